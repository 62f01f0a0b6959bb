// RUN: kiln opt %s --pass raise,bf16-products | filecheck %s

// CHECK: func.func @deep(
// CHECK: kiln.conv
// CHECK: (!torch.vtensor<[1,8,16],bf16>, !torch.vtensor<[3,16,4],bf16>)
func.func @deep(%x: !torch.vtensor<[1,16,8],f32>) -> !torch.vtensor<[1,4,6],f32> {
  %w = torch.vtensor.literal(dense<1.0> : tensor<4x16x3xf32>) : !torch.vtensor<[4,16,3],f32>
  %none = torch.constant.none
  %no = torch.constant.bool false
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %ones = torch.prim.ListConstruct %1 : (!torch.int) -> !torch.list<int>
  %zeros = torch.prim.ListConstruct %0 : (!torch.int) -> !torch.list<int>
  %y = "torch.aten.convolution"(%x, %w, %none, %ones, %zeros, %ones, %no, %zeros, %1) : (!torch.vtensor<[1,16,8],f32>, !torch.vtensor<[4,16,3],f32>, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int) -> !torch.vtensor<[1,4,6],f32>
  return %y : !torch.vtensor<[1,4,6],f32>
}

// -----

// CHECK: func.func @few_channels(
// CHECK: kiln.conv
// CHECK: (!torch.vtensor<[1,8,3],f32>, !torch.vtensor<[3,3,4],bf16>)
func.func @few_channels(%x: !torch.vtensor<[1,3,8],f32>) -> !torch.vtensor<[1,4,6],f32> {
  %w = torch.vtensor.literal(dense<1.0> : tensor<4x3x3xf32>) : !torch.vtensor<[4,3,3],f32>
  %none = torch.constant.none
  %no = torch.constant.bool false
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %ones = torch.prim.ListConstruct %1 : (!torch.int) -> !torch.list<int>
  %zeros = torch.prim.ListConstruct %0 : (!torch.int) -> !torch.list<int>
  %y = "torch.aten.convolution"(%x, %w, %none, %ones, %zeros, %ones, %no, %zeros, %1) : (!torch.vtensor<[1,3,8],f32>, !torch.vtensor<[4,3,3],f32>, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int) -> !torch.vtensor<[1,4,6],f32>
  return %y : !torch.vtensor<[1,4,6],f32>
}
