// RUN: kiln opt %s --pass raise,transposed-to-phases | filecheck %s

// CHECK: func.func @two_phases(
// CHECK: padding = array<i64: 1>, stride = array<i64: 1>, transposed = false
// CHECK: padding = array<i64: 0>, stride = array<i64: 1>, transposed = false
// CHECK: kiln.concat
// CHECK: return
func.func @two_phases(%x: !torch.vtensor<[1,3,5],f32>) -> !torch.vtensor<[1,8,10],f32> {
  %w = torch.vtensor.literal(dense<1.0> : tensor<3x8x4xf32>) : !torch.vtensor<[3,8,4],f32>
  %none = torch.constant.none
  %transposed = torch.constant.bool true
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %s = torch.constant.int 2
  %p = torch.constant.int 1
  %d = torch.constant.int 1
  %stride = torch.prim.ListConstruct %s : (!torch.int) -> !torch.list<int>
  %padding = torch.prim.ListConstruct %p : (!torch.int) -> !torch.list<int>
  %dilation = torch.prim.ListConstruct %d : (!torch.int) -> !torch.list<int>
  %zeros = torch.prim.ListConstruct %0 : (!torch.int) -> !torch.list<int>
  %y = "torch.aten.convolution"(%x, %w, %none, %stride, %padding, %dilation, %transposed, %zeros, %1) : (!torch.vtensor<[1,3,5],f32>, !torch.vtensor<[3,8,4],f32>, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int) -> !torch.vtensor<[1,8,10],f32>
  return %y : !torch.vtensor<[1,8,10],f32>
}

// -----

// CHECK: func.func @few_outputs(
// CHECK: transposed = true
// CHECK-NOT: kiln.concat
// CHECK: return
func.func @few_outputs(%x: !torch.vtensor<[1,3,5],f32>) -> !torch.vtensor<[1,2,10],f32> {
  %w = torch.vtensor.literal(dense<1.0> : tensor<3x2x4xf32>) : !torch.vtensor<[3,2,4],f32>
  %none = torch.constant.none
  %transposed = torch.constant.bool true
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %s = torch.constant.int 2
  %p = torch.constant.int 1
  %d = torch.constant.int 1
  %stride = torch.prim.ListConstruct %s : (!torch.int) -> !torch.list<int>
  %padding = torch.prim.ListConstruct %p : (!torch.int) -> !torch.list<int>
  %dilation = torch.prim.ListConstruct %d : (!torch.int) -> !torch.list<int>
  %zeros = torch.prim.ListConstruct %0 : (!torch.int) -> !torch.list<int>
  %y = "torch.aten.convolution"(%x, %w, %none, %stride, %padding, %dilation, %transposed, %zeros, %1) : (!torch.vtensor<[1,3,5],f32>, !torch.vtensor<[3,2,4],f32>, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int) -> !torch.vtensor<[1,2,10],f32>
  return %y : !torch.vtensor<[1,2,10],f32>
}

// -----

// CHECK: func.func @dilated(
// CHECK: transposed = true
// CHECK-NOT: kiln.concat
// CHECK: return
func.func @dilated(%x: !torch.vtensor<[1,3,5],f32>) -> !torch.vtensor<[1,8,13],f32> {
  %w = torch.vtensor.literal(dense<1.0> : tensor<3x8x4xf32>) : !torch.vtensor<[3,8,4],f32>
  %none = torch.constant.none
  %transposed = torch.constant.bool true
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %s = torch.constant.int 2
  %p = torch.constant.int 1
  %d = torch.constant.int 2
  %stride = torch.prim.ListConstruct %s : (!torch.int) -> !torch.list<int>
  %padding = torch.prim.ListConstruct %p : (!torch.int) -> !torch.list<int>
  %dilation = torch.prim.ListConstruct %d : (!torch.int) -> !torch.list<int>
  %zeros = torch.prim.ListConstruct %0 : (!torch.int) -> !torch.list<int>
  %y = "torch.aten.convolution"(%x, %w, %none, %stride, %padding, %dilation, %transposed, %zeros, %1) : (!torch.vtensor<[1,3,5],f32>, !torch.vtensor<[3,8,4],f32>, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int) -> !torch.vtensor<[1,8,13],f32>
  return %y : !torch.vtensor<[1,8,13],f32>
}
