// RUN: kiln opt %s --pass raise,fuse-cpu,place-concats --remarks | filecheck %s

// CHECK: func.func @branches(
// CHECK: kiln.matmul
// CHECK: kiln.blank
// CHECK: kiln.insert
// CHECK-SAME: start = "4"
// CHECK: kiln.slice
// CHECK: kiln.matmul
// CHECK: kiln.insert
// CHECK-SAME: start = "0"
// CHECK-NOT: kiln.concat
// CHECK: return
func.func @branches(%x: !torch.vtensor<[2,4],f32>, %w: !torch.vtensor<[4,4],f32>) -> (!torch.vtensor<[2,8],f32>) {
  %axis = torch.constant.int 1
  %a = "torch.aten.mm"(%x, %w) : (!torch.vtensor<[2,4],f32>, !torch.vtensor<[4,4],f32>) -> !torch.vtensor<[2,4],f32>
  %b = "torch.aten.mm"(%a, %w) : (!torch.vtensor<[2,4],f32>, !torch.vtensor<[4,4],f32>) -> !torch.vtensor<[2,4],f32>
  %ys = torch.prim.ListConstruct %b, %a : (!torch.vtensor<[2,4],f32>, !torch.vtensor<[2,4],f32>) -> !torch.list<vtensor>
  %y = "torch.aten.cat"(%ys, %axis) : (!torch.list<vtensor>, !torch.int) -> !torch.vtensor<[2,8],f32>
  return %y : !torch.vtensor<[2,8],f32>
}

// -----

// CHECK: func.func @dense(
// CHECK: kiln.blank
// CHECK-NOT: kiln.concat
// CHECK-NOT: kiln.blank
// CHECK: kiln.slice
// CHECK-SAME: -> !torch.vtensor<[2,8],f32>
// CHECK: kiln.matmul
// CHECK: kiln.insert
// CHECK-SAME: start = "8"
// CHECK: return
func.func @dense(%x: !torch.vtensor<[2,4],f32>, %w: !torch.vtensor<[4,4],f32>, %v: !torch.vtensor<[8,4],f32>) -> (!torch.vtensor<[2,12],f32>) {
  %axis = torch.constant.int 1
  %a = "torch.aten.mm"(%x, %w) : (!torch.vtensor<[2,4],f32>, !torch.vtensor<[4,4],f32>) -> !torch.vtensor<[2,4],f32>
  %js = torch.prim.ListConstruct %x, %a : (!torch.vtensor<[2,4],f32>, !torch.vtensor<[2,4],f32>) -> !torch.list<vtensor>
  %j = "torch.aten.cat"(%js, %axis) : (!torch.list<vtensor>, !torch.int) -> !torch.vtensor<[2,8],f32>
  %b = "torch.aten.mm"(%j, %v) : (!torch.vtensor<[2,8],f32>, !torch.vtensor<[8,4],f32>) -> !torch.vtensor<[2,4],f32>
  %ys = torch.prim.ListConstruct %x, %a, %b : (!torch.vtensor<[2,4],f32>, !torch.vtensor<[2,4],f32>, !torch.vtensor<[2,4],f32>) -> !torch.list<vtensor>
  %y = "torch.aten.cat"(%ys, %axis) : (!torch.list<vtensor>, !torch.int) -> !torch.vtensor<[2,12],f32>
  return %y : !torch.vtensor<[2,12],f32>
}

// -----

// CHECK: func.func @mostly_inputs(
// CHECK-NOT: kiln.insert
// CHECK: label = "concat"
// CHECK: return
func.func @mostly_inputs(%x: !torch.vtensor<[2,4],f32>, %w: !torch.vtensor<[4,4],f32>, %z: !torch.vtensor<[2,4],f32>) -> (!torch.vtensor<[2,12],f32>) {
  %axis = torch.constant.int 1
  %a = "torch.aten.mm"(%x, %w) : (!torch.vtensor<[2,4],f32>, !torch.vtensor<[4,4],f32>) -> !torch.vtensor<[2,4],f32>
  %ys = torch.prim.ListConstruct %x, %z, %a : (!torch.vtensor<[2,4],f32>, !torch.vtensor<[2,4],f32>, !torch.vtensor<[2,4],f32>) -> !torch.list<vtensor>
  %y = "torch.aten.cat"(%ys, %axis) : (!torch.list<vtensor>, !torch.int) -> !torch.vtensor<[2,12],f32>
  return %y : !torch.vtensor<[2,12],f32>
}

// -----

// CHECK: it repeats a piece
// CHECK: func.func @repeated(
// CHECK-NOT: kiln.insert
// CHECK: kiln.concat
// CHECK: return
func.func @repeated(%x: !torch.vtensor<[2,4],f32>, %w: !torch.vtensor<[4,4],f32>) -> (!torch.vtensor<[2,8],f32>) {
  %axis = torch.constant.int 1
  %a = "torch.aten.mm"(%x, %w) : (!torch.vtensor<[2,4],f32>, !torch.vtensor<[4,4],f32>) -> !torch.vtensor<[2,4],f32>
  %ys = torch.prim.ListConstruct %a, %a : (!torch.vtensor<[2,4],f32>, !torch.vtensor<[2,4],f32>) -> !torch.list<vtensor>
  %y = "torch.aten.cat"(%ys, %axis) : (!torch.list<vtensor>, !torch.int) -> !torch.vtensor<[2,8],f32>
  return %y : !torch.vtensor<[2,8],f32>
}
