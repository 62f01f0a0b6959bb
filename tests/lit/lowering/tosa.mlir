// RUN: kiln opt %s --pass raise,fold,fuse-elementwise,fuse-epilogues,lower-tosa --remarks | filecheck %s

// CHECK: func.func @integers(
// CHECK-NOT: f32
// CHECK: tosa.conv2d
// CHECK-NOT: f32
// CHECK: tosa.rescale
func.func @integers(%x: !torch.vtensor<[3,2],si8>) -> !torch.vtensor<[3,2],si8> {
  %low = torch.constant.int -128
  %high = torch.constant.int 127
  %int8 = torch.constant.int 1
  %w = torch.vtensor.literal(dense<[[1, 2], [3, 4]]> : tensor<2x2xsi8>) : !torch.vtensor<[2,2],si8>
  %b = torch.vtensor.literal(dense<[1.0, 2.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %xf_scale = torch.constant.float 0.5
  %xf_zero = torch.constant.int 1
  %xf = torch.operator "torch.quantized_decomposed.dequantize_per_tensor"(%x, %xf_scale, %xf_zero, %low, %high, %int8) : (!torch.vtensor<[3,2],si8>, !torch.float, !torch.int, !torch.int, !torch.int, !torch.int) -> !torch.vtensor<[3,2],f32>
  %wf_scale = torch.constant.float 0.25
  %wf_zero = torch.constant.int 0
  %wf = torch.operator "torch.quantized_decomposed.dequantize_per_tensor"(%w, %wf_scale, %wf_zero, %low, %high, %int8) : (!torch.vtensor<[2,2],si8>, !torch.float, !torch.int, !torch.int, !torch.int, !torch.int) -> !torch.vtensor<[2,2],f32>
  %y = torch.aten.linear %xf, %wf, %b : !torch.vtensor<[3,2],f32>, !torch.vtensor<[2,2],f32>, !torch.vtensor<[2],f32> -> !torch.vtensor<[3,2],f32>
  %z_scale = torch.constant.float 0.25
  %z_zero = torch.constant.int 3
  %z = torch.operator "torch.quantized_decomposed.quantize_per_tensor"(%y, %z_scale, %z_zero, %low, %high, %int8) : (!torch.vtensor<[3,2],f32>, !torch.float, !torch.int, !torch.int, !torch.int, !torch.int) -> !torch.vtensor<[3,2],si8>
  return %z : !torch.vtensor<[3,2],si8>
}

// -----

// CHECK: TOSA has nothing for math.atan
// CHECK: func.func @lacking(
// CHECK: kiln.map
func.func @lacking(%xf: !torch.vtensor<[3,2],f32>) -> !torch.vtensor<[3,2],f32> {
  %y = torch.aten.atan %xf : !torch.vtensor<[3,2],f32> -> !torch.vtensor<[3,2],f32>
  return %y : !torch.vtensor<[3,2],f32>
}
