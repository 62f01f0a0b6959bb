// RUN: kiln opt %s --pass raise,concat-to-map | filecheck %s

// CHECK: func.func @few(
// CHECK: kiln.map
// CHECK: kiln.lookup
// CHECK: kiln.lookup
// CHECK-NOT: kiln.concat
// CHECK: return
func.func @few(%a: !torch.vtensor<[2,3],f32>, %b: !torch.vtensor<[2,4],f32>) -> (!torch.vtensor<[2,7],f32>) {
  %list_a_b = torch.prim.ListConstruct %a, %b : (!torch.vtensor<[2,3],f32>, !torch.vtensor<[2,4],f32>) -> !torch.list<vtensor>
  %int1 = torch.constant.int 1
  %y = "torch.aten.cat"(%list_a_b, %int1) : (!torch.list<vtensor>, !torch.int) -> !torch.vtensor<[2,7],f32>
  return %y : !torch.vtensor<[2,7],f32>
}

// -----

// CHECK: func.func @many_stay(
// CHECK: kiln.concat
// CHECK: return
func.func @many_stay(%a: !torch.vtensor<[2,3],f32>) -> (!torch.vtensor<[2,15],f32>) {
  %list_a_a_a_a_a = torch.prim.ListConstruct %a, %a, %a, %a, %a : (!torch.vtensor<[2,3],f32>, !torch.vtensor<[2,3],f32>, !torch.vtensor<[2,3],f32>, !torch.vtensor<[2,3],f32>, !torch.vtensor<[2,3],f32>) -> !torch.list<vtensor>
  %int1 = torch.constant.int 1
  %y = "torch.aten.cat"(%list_a_a_a_a_a, %int1) : (!torch.list<vtensor>, !torch.int) -> !torch.vtensor<[2,15],f32>
  return %y : !torch.vtensor<[2,15],f32>
}

// -----

// CHECK: func.func @a_longer_one_extends_the_last(
// CHECK: [[FOUR:%[0-9]+]] = "kiln.map"
// CHECK: "kiln.lookup"([[FOUR]],
// CHECK-NOT: kiln.concat
// CHECK: return
func.func @a_longer_one_extends_the_last(%a: !torch.vtensor<[2,3],f32>) -> (!torch.vtensor<[2,12],f32>, !torch.vtensor<[2,15],f32>) {
  %four = torch.prim.ListConstruct %a, %a, %a, %a : (!torch.vtensor<[2,3],f32>, !torch.vtensor<[2,3],f32>, !torch.vtensor<[2,3],f32>, !torch.vtensor<[2,3],f32>) -> !torch.list<vtensor>
  %five = torch.prim.ListConstruct %a, %a, %a, %a, %a : (!torch.vtensor<[2,3],f32>, !torch.vtensor<[2,3],f32>, !torch.vtensor<[2,3],f32>, !torch.vtensor<[2,3],f32>, !torch.vtensor<[2,3],f32>) -> !torch.list<vtensor>
  %int1 = torch.constant.int 1
  %x = "torch.aten.cat"(%four, %int1) : (!torch.list<vtensor>, !torch.int) -> !torch.vtensor<[2,12],f32>
  %y = "torch.aten.cat"(%five, %int1) : (!torch.list<vtensor>, !torch.int) -> !torch.vtensor<[2,15],f32>
  return %x, %y : !torch.vtensor<[2,12],f32>, !torch.vtensor<[2,15],f32>
}
