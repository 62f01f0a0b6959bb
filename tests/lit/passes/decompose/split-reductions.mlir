// RUN: kiln opt %s --pass raise,split-reductions --remarks | filecheck %s

// CHECK: func.func @groups(
// CHECK: axes = array<i64: 1>
// CHECK-SAME: !torch.vtensor<[20,1,8,4],f32>
// CHECK: axes = array<i64: 0, 1, 3>
// CHECK: return
func.func @groups(%x: !torch.vtensor<[20,30,8,4],f32>) -> (!torch.vtensor<[1,1,8,1],f32>) {
  %axes0 = torch.constant.int 0
  %axes1 = torch.constant.int 1
  %axes2 = torch.constant.int 3
  %axes = torch.prim.ListConstruct %axes0, %axes1, %axes2 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %yes = torch.constant.bool true
  %none = torch.constant.none
  %y = "torch.aten.var.correction"(%x, %axes, %none, %yes) : (!torch.vtensor<[20,30,8,4],f32>, !torch.list<int>, !torch.none, !torch.bool) -> !torch.vtensor<[1,1,8,1],f32>
  return %y : !torch.vtensor<[1,1,8,1],f32>
}

// -----

// CHECK: func.func @one_long_axis(
// CHECK: shape = "4; 256; 8; 4"
// CHECK: shape = "4; 1; 8; 4"
// CHECK: return
func.func @one_long_axis(%x: !torch.vtensor<[1024,8,4],f32>) -> (!torch.vtensor<[1,8,1],f32>) {
  %axes0 = torch.constant.int 0
  %axes1 = torch.constant.int 2
  %axes = torch.prim.ListConstruct %axes0, %axes1 : (!torch.int, !torch.int) -> !torch.list<int>
  %yes = torch.constant.bool true
  %none = torch.constant.none
  %y = "torch.aten.var.correction"(%x, %axes, %none, %yes) : (!torch.vtensor<[1024,8,4],f32>, !torch.list<int>, !torch.none, !torch.bool) -> !torch.vtensor<[1,8,1],f32>
  return %y : !torch.vtensor<[1,8,1],f32>
}

// -----

// CHECK: func.func @channels_first(
// CHECK: kiln.map
// CHECK-NOT: kiln.map
// CHECK: return
func.func @channels_first(%x: !torch.vtensor<[8,4,20,30],f32>) -> (!torch.vtensor<[8,1,1,1],f32>) {
  %axes0 = torch.constant.int 1
  %axes1 = torch.constant.int 2
  %axes2 = torch.constant.int 3
  %axes = torch.prim.ListConstruct %axes0, %axes1, %axes2 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %yes = torch.constant.bool true
  %none = torch.constant.none
  %y = "torch.aten.var.correction"(%x, %axes, %none, %yes) : (!torch.vtensor<[8,4,20,30],f32>, !torch.list<int>, !torch.none, !torch.bool) -> !torch.vtensor<[8,1,1,1],f32>
  return %y : !torch.vtensor<[8,1,1,1],f32>
}

// -----

// CHECK: func.func @small(
// CHECK: kiln.map
// CHECK-NOT: kiln.map
// CHECK: return
func.func @small(%x: !torch.vtensor<[5,9,8,4],f32>) -> (!torch.vtensor<[1,1,8,1],f32>) {
  %axes0 = torch.constant.int 0
  %axes1 = torch.constant.int 1
  %axes2 = torch.constant.int 3
  %axes = torch.prim.ListConstruct %axes0, %axes1, %axes2 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %yes = torch.constant.bool true
  %none = torch.constant.none
  %y = "torch.aten.var.correction"(%x, %axes, %none, %yes) : (!torch.vtensor<[5,9,8,4],f32>, !torch.list<int>, !torch.none, !torch.bool) -> !torch.vtensor<[1,1,8,1],f32>
  return %y : !torch.vtensor<[1,1,8,1],f32>
}

// -----

// CHECK: is no moment about the mean
// CHECK: func.func @softmax(
// CHECK: kiln.map
// CHECK-NOT: kiln.map
// CHECK: return
func.func @softmax(%x: !torch.vtensor<[1024,512],f32>) -> (!torch.vtensor<[1024,512],f32>) {
  %axis = torch.constant.int 0
  %no = torch.constant.bool false
  %y = "torch.aten._softmax"(%x, %axis, %no) : (!torch.vtensor<[1024,512],f32>, !torch.int, !torch.bool) -> !torch.vtensor<[1024,512],f32>
  return %y : !torch.vtensor<[1024,512],f32>
}
