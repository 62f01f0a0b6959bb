// RUN: kiln opt %s --pass raise,quantize-int4-weights --remarks | filecheck %s

// CHECK: func.func @whole_blocks(
// CHECK: label = "quantize"
// CHECK: kiln.block_matmul
// CHECK: [64,32],ui8>, !torch.vtensor<[64,2],bf16>
// CHECK: return
func.func @whole_blocks(%x: !torch.vtensor<[3,64],f32>, %v: !torch.vtensor<[64,2],f32>) -> !torch.vtensor<[3,2],f32> {
  %w = torch.vtensor.literal(dense<0.5> : tensor<64x64xf32>) : !torch.vtensor<[64,64],f32>
  %y = "torch.aten.mm"(%x, %w) : (!torch.vtensor<[3,64],f32>, !torch.vtensor<[64,64],f32>) -> !torch.vtensor<[3,64],f32>
  %z = "torch.aten.mm"(%y, %v) : (!torch.vtensor<[3,64],f32>, !torch.vtensor<[64,2],f32>) -> !torch.vtensor<[3,2],f32>
  return %z : !torch.vtensor<[3,2],f32>
}

// -----

// CHECK: its depth is no multiple of 32
// CHECK: func.func @ragged(
// CHECK-NOT: kiln.block_matmul
// CHECK: return
func.func @ragged(%x: !torch.vtensor<[3,40],f32>, %v: !torch.vtensor<[64,2],f32>) -> !torch.vtensor<[3,2],f32> {
  %w = torch.vtensor.literal(dense<0.5> : tensor<40x64xf32>) : !torch.vtensor<[40,64],f32>
  %y = "torch.aten.mm"(%x, %w) : (!torch.vtensor<[3,40],f32>, !torch.vtensor<[40,64],f32>) -> !torch.vtensor<[3,64],f32>
  %z = "torch.aten.mm"(%y, %v) : (!torch.vtensor<[3,64],f32>, !torch.vtensor<[64,2],f32>) -> !torch.vtensor<[3,2],f32>
  return %z : !torch.vtensor<[3,2],f32>
}

// -----

// CHECK: it is an output head
// CHECK: func.func @head(
// CHECK-NOT: kiln.block_matmul
// CHECK: [64,64],si8>
// CHECK: return
func.func @head(%x: !torch.vtensor<[3,64],f32>, %v: !torch.vtensor<[64,2],f32>) -> !torch.vtensor<[3,64],f32> {
  %w = torch.vtensor.literal(dense<0.5> : tensor<64x64xf32>) : !torch.vtensor<[64,64],f32>
  %y = "torch.aten.mm"(%x, %w) : (!torch.vtensor<[3,64],f32>, !torch.vtensor<[64,64],f32>) -> !torch.vtensor<[3,64],f32>
  return %y : !torch.vtensor<[3,64],f32>
}
