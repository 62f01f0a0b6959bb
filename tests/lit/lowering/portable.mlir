// RUN: kiln opt %s --pass raise,fold,fuse,lower-portable | filecheck %s

// One region takes in the residual add, returns the sum, and applies the activation.
// CHECK: func.func @rms_norm(
// CHECK-NOT: linalg.generic
// CHECK: flow.dispatch.region
// CHECK: arith.addf
// CHECK: math.sqrt
// CHECK: arith.select
// CHECK: flow.return
// CHECK-NOT: linalg.generic
// CHECK: return
func.func @rms_norm(%x: !torch.vtensor<[4,8],f32>, %r: !torch.vtensor<[4,8],f32>, %w: !torch.vtensor<[8],f32>) -> (!torch.vtensor<[4,8],f32>, !torch.vtensor<[4,8],f32>) {
  %int1 = torch.constant.int 1
  %s = "torch.aten.add.Tensor"(%x, %r, %int1) : (!torch.vtensor<[4,8],f32>, !torch.vtensor<[4,8],f32>, !torch.int) -> !torch.vtensor<[4,8],f32>
  %int8 = torch.constant.int 8
  %list_8 = torch.prim.ListConstruct %int8 : (!torch.int) -> !torch.list<int>
  %none = torch.constant.none
  %n = "torch.aten.rms_norm"(%s, %list_8, %w, %none) : (!torch.vtensor<[4,8],f32>, !torch.list<int>, !torch.vtensor<[8],f32>, !torch.none) -> !torch.vtensor<[4,8],f32>
  %y = "torch.aten.relu"(%n) : (!torch.vtensor<[4,8],f32>) -> !torch.vtensor<[4,8],f32>
  return %y, %s : !torch.vtensor<[4,8],f32>, !torch.vtensor<[4,8],f32>
}

// -----

// Left outside any region, for IREE to fuse.
// CHECK: func.func @elementwise(
// CHECK-NOT: flow.dispatch.region
// CHECK: linalg.generic
// CHECK: return
func.func @elementwise(%x: !torch.vtensor<[4,8],f32>) -> (!torch.vtensor<[4,8],f32>) {
  %y = "torch.aten.relu"(%x) : (!torch.vtensor<[4,8],f32>) -> !torch.vtensor<[4,8],f32>
  return %y : !torch.vtensor<[4,8],f32>
}

// -----

// CHECK: func.func @convolution(
// CHECK: linalg.fill
// CHECK: "reduction", "reduction", "reduction"
// CHECK-NOT: kiln.conv
// CHECK: return
func.func @convolution(%x: !torch.vtensor<[1,2,4,4],f32>, %w: !torch.vtensor<[3,2,3,3],f32>) -> (!torch.vtensor<[1,3,4,4],f32>) {
  %none = torch.constant.none
  %int1 = torch.constant.int 1
  %list_1_1 = torch.prim.ListConstruct %int1, %int1 : (!torch.int, !torch.int) -> !torch.list<int>
  %false = torch.constant.bool false
  %int0 = torch.constant.int 0
  %list_0_0 = torch.prim.ListConstruct %int0, %int0 : (!torch.int, !torch.int) -> !torch.list<int>
  %c = "torch.aten.convolution"(%x, %w, %none, %list_1_1, %list_1_1, %list_1_1, %false, %list_0_0, %int1) : (!torch.vtensor<[1,2,4,4],f32>, !torch.vtensor<[3,2,3,3],f32>, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int) -> !torch.vtensor<[1,3,4,4],f32>
  return %c : !torch.vtensor<[1,3,4,4],f32>
}

// -----

// The differences are never a tensor.
// CHECK: func.func @distance(
// CHECK-NOT: tensor<30x20x4xf32>
// CHECK: math.absf
// CHECK-NOT: tensor<30x20x4xf32>
// CHECK: return
func.func @distance(%a: !torch.vtensor<[30,4],f32>, %b: !torch.vtensor<[20,4],f32>) -> (!torch.vtensor<[30,20],f32>) {
  %float1_0 = torch.constant.float 1.000000e+00
  %int0 = torch.constant.int 0
  %y = torch.operator "torch.kiln.cdist"(%a, %b, %float1_0, %int0) : (!torch.vtensor<[30,4],f32>, !torch.vtensor<[20,4],f32>, !torch.float, !torch.int) -> !torch.vtensor<[30,20],f32>
  return %y : !torch.vtensor<[30,20],f32>
}
