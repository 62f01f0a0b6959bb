// RUN: kiln opt %s --pass raise,quantize-int8 --remarks | filecheck %s

// CHECK: func.func @by_row(
// CHECK: label = "quantize"
// CHECK: kiln.matmul
// CHECK: arith.sitofp
// CHECK: [3,64],ui8>, !torch.vtensor<[64,64],si8>
// CHECK: return
func.func @by_row(%x: !torch.vtensor<[3,64],f32>, %v: !torch.vtensor<[64,2],f32>) -> !torch.vtensor<[3,2],f32> {
  %w = torch.vtensor.literal(dense<0.5> : tensor<64x64xf32>) : !torch.vtensor<[64,64],f32>
  %y = "torch.aten.mm"(%x, %w) : (!torch.vtensor<[3,64],f32>, !torch.vtensor<[64,64],f32>) -> !torch.vtensor<[3,64],f32>
  %z = "torch.aten.mm"(%y, %v) : (!torch.vtensor<[3,64],f32>, !torch.vtensor<[64,2],f32>) -> !torch.vtensor<[3,2],f32>
  return %z : !torch.vtensor<[3,2],f32>
}

// -----

// CHECK: so small a layer is faster in floats
// CHECK: func.func @small(
// CHECK-NOT: ui8
// CHECK: [3,64],f32>, !torch.vtensor<[64,8],si8>
// CHECK: return
func.func @small(%x: !torch.vtensor<[3,64],f32>, %v: !torch.vtensor<[8,2],f32>) -> !torch.vtensor<[3,2],f32> {
  %w = torch.vtensor.literal(dense<0.5> : tensor<64x8xf32>) : !torch.vtensor<[64,8],f32>
  %y = "torch.aten.mm"(%x, %w) : (!torch.vtensor<[3,64],f32>, !torch.vtensor<[64,8],f32>) -> !torch.vtensor<[3,8],f32>
  %z = "torch.aten.mm"(%y, %v) : (!torch.vtensor<[3,8],f32>, !torch.vtensor<[8,2],f32>) -> !torch.vtensor<[3,2],f32>
  return %z : !torch.vtensor<[3,2],f32>
}
