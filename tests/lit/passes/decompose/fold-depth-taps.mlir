// RUN: kiln opt %s --pass raise,fold-depth-taps | filecheck %s

// CHECK: func.func @clip(
// CHECK: "frames"
// CHECK: kiln.conv
// CHECK: [4,8,8,96]
func.func @clip(%x: !torch.vtensor<[1,32,4,8,8],f32>) -> !torch.vtensor<[1,32,4,8,8],f32> {
  %w = torch.vtensor.literal(dense<1.0> : tensor<32x32x3x3x3xf32>) : !torch.vtensor<[32,32,3,3,3],f32>
  %none = torch.constant.none
  %no = torch.constant.bool false
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %stride = torch.prim.ListConstruct %1, %1, %1 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %ones = torch.prim.ListConstruct %1, %1, %1 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %zeros = torch.prim.ListConstruct %0, %0, %0 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %y = "torch.aten.convolution"(%x, %w, %none, %stride, %ones, %ones, %no, %zeros, %1) : (!torch.vtensor<[1,32,4,8,8],f32>, !torch.vtensor<[32,32,3,3,3],f32>, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int) -> !torch.vtensor<[1,32,4,8,8],f32>
  return %y : !torch.vtensor<[1,32,4,8,8],f32>
}

// -----

// Two of the three taps meet only padding.
// CHECK: func.func @one_frame(
// CHECK-NOT: "frames"
// CHECK: kiln.conv
// CHECK: [3,3,32,32]
func.func @one_frame(%x: !torch.vtensor<[1,32,1,8,8],f32>) -> !torch.vtensor<[1,32,1,8,8],f32> {
  %w = torch.vtensor.literal(dense<1.0> : tensor<32x32x3x3x3xf32>) : !torch.vtensor<[32,32,3,3,3],f32>
  %none = torch.constant.none
  %no = torch.constant.bool false
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %stride = torch.prim.ListConstruct %1, %1, %1 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %ones = torch.prim.ListConstruct %1, %1, %1 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %zeros = torch.prim.ListConstruct %0, %0, %0 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %y = "torch.aten.convolution"(%x, %w, %none, %stride, %ones, %ones, %no, %zeros, %1) : (!torch.vtensor<[1,32,1,8,8],f32>, !torch.vtensor<[32,32,3,3,3],f32>, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int) -> !torch.vtensor<[1,32,1,8,8],f32>
  return %y : !torch.vtensor<[1,32,1,8,8],f32>
}

// -----

// Winograd's method needs a stride of 1.
// CHECK: func.func @strided(
// CHECK-NOT: "frames"
// CHECK: kiln.conv
// CHECK: [3,3,3,32,32]
func.func @strided(%x: !torch.vtensor<[1,32,4,8,8],f32>) -> !torch.vtensor<[1,32,4,4,4],f32> {
  %w = torch.vtensor.literal(dense<1.0> : tensor<32x32x3x3x3xf32>) : !torch.vtensor<[32,32,3,3,3],f32>
  %none = torch.constant.none
  %no = torch.constant.bool false
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %stride = torch.prim.ListConstruct %1, %2, %2 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %ones = torch.prim.ListConstruct %1, %1, %1 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %zeros = torch.prim.ListConstruct %0, %0, %0 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %y = "torch.aten.convolution"(%x, %w, %none, %stride, %ones, %ones, %no, %zeros, %1) : (!torch.vtensor<[1,32,4,8,8],f32>, !torch.vtensor<[32,32,3,3,3],f32>, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int) -> !torch.vtensor<[1,32,4,4,4],f32>
  return %y : !torch.vtensor<[1,32,4,4,4],f32>
}

// -----

// CHECK: func.func @few_channels(
// CHECK-NOT: "frames"
// CHECK: kiln.conv
// CHECK: [3,3,3,3,32]
func.func @few_channels(%x: !torch.vtensor<[1,3,4,8,8],f32>) -> !torch.vtensor<[1,32,4,8,8],f32> {
  %w = torch.vtensor.literal(dense<1.0> : tensor<32x3x3x3x3xf32>) : !torch.vtensor<[32,3,3,3,3],f32>
  %none = torch.constant.none
  %no = torch.constant.bool false
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %stride = torch.prim.ListConstruct %1, %1, %1 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %ones = torch.prim.ListConstruct %1, %1, %1 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %zeros = torch.prim.ListConstruct %0, %0, %0 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %y = "torch.aten.convolution"(%x, %w, %none, %stride, %ones, %ones, %no, %zeros, %1) : (!torch.vtensor<[1,3,4,8,8],f32>, !torch.vtensor<[32,3,3,3,3],f32>, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int) -> !torch.vtensor<[1,32,4,8,8],f32>
  return %y : !torch.vtensor<[1,32,4,8,8],f32>
}
