// RUN: kiln opt %s --pass raise,fuse,f16-operands --remarks | filecheck %s --check-prefixes=CHECK,GPU
// RUN: kiln opt %s --pass raise,fuse,f16-weights --remarks | filecheck %s --check-prefixes=CHECK,CPU

// The conversion between the two layers is in the first one's epilogue.
// CHECK: func.func @two_layers(
// GPU: "kiln.matmul"
// GPU: (!torch.vtensor<[3,16],f16>, !torch.vtensor<[16,16],f16>) -> !torch.vtensor<[3,16],f16>
// GPU-NOT: "kiln.map"
// GPU: (!torch.vtensor<[3,16],f16>, !torch.vtensor<[16,16],f16>) -> !torch.vtensor<[3,16],f32>
// CPU: (!torch.vtensor<[3,16],f32>, !torch.vtensor<[16,16],f16>) -> !torch.vtensor<[3,16],f32>
func.func @two_layers(%x: !torch.vtensor<[3,16],f32>) -> !torch.vtensor<[3,16],f32> {
  %w = torch.vtensor.literal(dense<0.1> : tensor<16x16xf32>) : !torch.vtensor<[16,16],f32>
  %y = torch.aten.mm %x, %w : !torch.vtensor<[3,16],f32>, !torch.vtensor<[16,16],f32> -> !torch.vtensor<[3,16],f32>
  %z = torch.aten.mm %y, %w : !torch.vtensor<[3,16],f32>, !torch.vtensor<[16,16],f32> -> !torch.vtensor<[3,16],f32>
  return %z : !torch.vtensor<[3,16],f32>
}

// -----

// CHECK: its weight is too large for f16
// CHECK: func.func @large_weight(
// CHECK-NOT: f16
// CHECK: return
func.func @large_weight(%x: !torch.vtensor<[3,16],f32>) -> !torch.vtensor<[3,2],f32> {
  %w = torch.vtensor.literal(dense<1.0e5> : tensor<16x2xf32>) : !torch.vtensor<[16,2],f32>
  %y = torch.aten.mm %x, %w : !torch.vtensor<[3,16],f32>, !torch.vtensor<[16,2],f32> -> !torch.vtensor<[3,2],f32>
  return %y : !torch.vtensor<[3,2],f32>
}

// -----

// CHECK: its weight is too small for f16
// CHECK: func.func @small_weight(
// CHECK-NOT: f16
// CHECK: return
func.func @small_weight(%x: !torch.vtensor<[3,16],f32>) -> !torch.vtensor<[3,2],f32> {
  %w = torch.vtensor.literal(dense<1.0e-8> : tensor<16x2xf32>) : !torch.vtensor<[16,2],f32>
  %y = torch.aten.mm %x, %w : !torch.vtensor<[3,16],f32>, !torch.vtensor<[16,2],f32> -> !torch.vtensor<[3,2],f32>
  return %y : !torch.vtensor<[3,2],f32>
}

// -----

// CHECK: it sums fewer than 16 products
// CHECK: func.func @outer_product(
// CHECK-NOT: f16
// CHECK: return
func.func @outer_product(%x: !torch.vtensor<[3,1],f32>, %w: !torch.vtensor<[1,2],f32>) -> !torch.vtensor<[3,2],f32> {
  %y = torch.aten.mm %x, %w : !torch.vtensor<[3,1],f32>, !torch.vtensor<[1,2],f32> -> !torch.vtensor<[3,2],f32>
  return %y : !torch.vtensor<[3,2],f32>
}
