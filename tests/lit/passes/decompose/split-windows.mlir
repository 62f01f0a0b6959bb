// RUN: kiln opt %s --cpu x86-64-v3 --pass raise,split-windows | filecheck %s

// The outer taps each meet 100 of the 400 inputs.
// CHECK: func.func @dilated(
// CHECK-NOT: kiln.conv"
// CHECK: kiln.matmul
// CHECK: [1,100,2]
// CHECK: kiln.matmul
// CHECK: [1,400,2]
// CHECK: kiln.matmul
// CHECK: conv_sum
func.func @dilated(%x: !torch.vtensor<[1,128,400],f32>) -> !torch.vtensor<[1,2,400],f32> {
  %w = torch.vtensor.literal(dense<1.0> : tensor<2x128x3xf32>) : !torch.vtensor<[2,128,3],f32>
  %none = torch.constant.none
  %transposed = torch.constant.bool false
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %s = torch.constant.int 1
  %p = torch.constant.int 300
  %d = torch.constant.int 300
  %stride = torch.prim.ListConstruct %s : (!torch.int) -> !torch.list<int>
  %padding = torch.prim.ListConstruct %p : (!torch.int) -> !torch.list<int>
  %dilation = torch.prim.ListConstruct %d : (!torch.int) -> !torch.list<int>
  %zeros = torch.prim.ListConstruct %0 : (!torch.int) -> !torch.list<int>
  %y = "torch.aten.convolution"(%x, %w, %none, %stride, %padding, %dilation, %transposed, %zeros, %1) : (!torch.vtensor<[1,128,400],f32>, !torch.vtensor<[2,128,3],f32>, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int) -> !torch.vtensor<[1,2,400],f32>
  return %y : !torch.vtensor<[1,2,400],f32>
}

// -----

// CHECK: func.func @patch_fits(
// CHECK-NOT: kiln.matmul
// CHECK: kiln.conv
// CHECK-NOT: conv_sum
// CHECK: return
func.func @patch_fits(%x: !torch.vtensor<[1,128,400],f32>) -> !torch.vtensor<[1,2,400],f32> {
  %w = torch.vtensor.literal(dense<1.0> : tensor<2x128x3xf32>) : !torch.vtensor<[2,128,3],f32>
  %none = torch.constant.none
  %transposed = torch.constant.bool false
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %s = torch.constant.int 1
  %p = torch.constant.int 8
  %d = torch.constant.int 8
  %stride = torch.prim.ListConstruct %s : (!torch.int) -> !torch.list<int>
  %padding = torch.prim.ListConstruct %p : (!torch.int) -> !torch.list<int>
  %dilation = torch.prim.ListConstruct %d : (!torch.int) -> !torch.list<int>
  %zeros = torch.prim.ListConstruct %0 : (!torch.int) -> !torch.list<int>
  %y = "torch.aten.convolution"(%x, %w, %none, %stride, %padding, %dilation, %transposed, %zeros, %1) : (!torch.vtensor<[1,128,400],f32>, !torch.vtensor<[2,128,3],f32>, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int) -> !torch.vtensor<[1,2,400],f32>
  return %y : !torch.vtensor<[1,2,400],f32>
}
