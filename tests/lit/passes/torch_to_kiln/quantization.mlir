// RUN: kiln opt %s --pass convert-quantization | filecheck %s

// CHECK: func.func @requantize(
// CHECK: label = "dequantize"
// CHECK: kiln.round
// CHECK-NOT: torch.operator
// CHECK: return
func.func @requantize(%x: !torch.vtensor<[3,2],si8>) -> !torch.vtensor<[3,2],si8> {
  %low = torch.constant.int -128
  %high = torch.constant.int 127
  %int8 = torch.constant.int 1
  %xf_scale = torch.constant.float 0.5
  %xf_zero = torch.constant.int 1
  %xf = torch.operator "torch.quantized_decomposed.dequantize_per_tensor"(%x, %xf_scale, %xf_zero, %low, %high, %int8) : (!torch.vtensor<[3,2],si8>, !torch.float, !torch.int, !torch.int, !torch.int, !torch.int) -> !torch.vtensor<[3,2],f32>
  %y_scale = torch.constant.float 0.25
  %y_zero = torch.constant.int 3
  %y = torch.operator "torch.quantized_decomposed.quantize_per_tensor"(%xf, %y_scale, %y_zero, %low, %high, %int8) : (!torch.vtensor<[3,2],f32>, !torch.float, !torch.int, !torch.int, !torch.int, !torch.int) -> !torch.vtensor<[3,2],si8>
  return %y : !torch.vtensor<[3,2],si8>
}

// -----

// CHECK: func.func @constant(
// CHECK-NOT: kiln.map
// CHECK: 7.500000e-01
func.func @constant() -> !torch.vtensor<[2,2],f32> {
  %low = torch.constant.int -128
  %high = torch.constant.int 127
  %int8 = torch.constant.int 1
  %w = torch.vtensor.literal(dense<[[1, 2], [3, 4]]> : tensor<2x2xsi8>) : !torch.vtensor<[2,2],si8>
  %wf_scale = torch.constant.float 0.25
  %wf_zero = torch.constant.int 0
  %wf = torch.operator "torch.quantized_decomposed.dequantize_per_tensor"(%w, %wf_scale, %wf_zero, %low, %high, %int8) : (!torch.vtensor<[2,2],si8>, !torch.float, !torch.int, !torch.int, !torch.int, !torch.int) -> !torch.vtensor<[2,2],f32>
  return %wf : !torch.vtensor<[2,2],f32>
}
