// RUN: kiln opt %s --pass raise,vector-products | filecheck %s

// CHECK: func.func @one_row(
// CHECK-NOT: kiln.matmul
// CHECK: kiln.reduce
func.func @one_row(%x: !torch.vtensor<[1,8],f32>, %w: !torch.vtensor<[8,4],f32>) -> !torch.vtensor<[1,4],f32> {
  %y = torch.aten.mm %x, %w : !torch.vtensor<[1,8],f32>, !torch.vtensor<[8,4],f32> -> !torch.vtensor<[1,4],f32>
  return %y : !torch.vtensor<[1,4],f32>
}

// -----

// CHECK: func.func @two_rows(
// CHECK: kiln.matmul
func.func @two_rows(%x: !torch.vtensor<[2,8],f32>, %w: !torch.vtensor<[8,4],f32>) -> !torch.vtensor<[2,4],f32> {
  %y = torch.aten.mm %x, %w : !torch.vtensor<[2,8],f32>, !torch.vtensor<[8,4],f32> -> !torch.vtensor<[2,4],f32>
  return %y : !torch.vtensor<[2,4],f32>
}

// -----

// CHECK: func.func @constant_weights(
// CHECK: kiln.matmul
func.func @constant_weights(%x: !torch.vtensor<[1,8],f32>) -> !torch.vtensor<[1,4],f32> {
  %w = torch.vtensor.literal(dense<1.0> : tensor<8x4xf32>) : !torch.vtensor<[8,4],f32>
  %y = torch.aten.mm %x, %w : !torch.vtensor<[1,8],f32>, !torch.vtensor<[8,4],f32> -> !torch.vtensor<[1,4],f32>
  return %y : !torch.vtensor<[1,4],f32>
}
