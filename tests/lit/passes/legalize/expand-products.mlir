// RUN: kiln opt %s --pass raise,expand-products | filecheck %s

// CHECK: func.func @no_terms(
// CHECK-NOT: kiln.matmul
// CHECK: return
func.func @no_terms(%x: !torch.vtensor<[2,0],f32>, %w: !torch.vtensor<[0,4],f32>) -> !torch.vtensor<[2,4],f32> {
  %y = torch.aten.mm %x, %w : !torch.vtensor<[2,0],f32>, !torch.vtensor<[0,4],f32> -> !torch.vtensor<[2,4],f32>
  return %y : !torch.vtensor<[2,4],f32>
}

// -----

// CHECK: func.func @some_terms(
// CHECK: kiln.matmul
func.func @some_terms(%x: !torch.vtensor<[2,8],f32>, %w: !torch.vtensor<[8,4],f32>) -> !torch.vtensor<[2,4],f32> {
  %y = torch.aten.mm %x, %w : !torch.vtensor<[2,8],f32>, !torch.vtensor<[8,4],f32> -> !torch.vtensor<[2,4],f32>
  return %y : !torch.vtensor<[2,4],f32>
}

// -----

// CHECK: func.func @any_convolution(
// CHECK-NOT: "kiln.conv"
// CHECK: kiln.reduce
func.func @any_convolution(%x: !torch.vtensor<[1,3,4,8,8],f32>) -> !torch.vtensor<[1,32,4,8,8],f32> {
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
