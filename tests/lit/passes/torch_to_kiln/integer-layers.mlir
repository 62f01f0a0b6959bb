// RUN: kiln opt %s --pass integer-layers --remarks | filecheck %s

// The bias is 1 and 2 over 0.5 * 0.25, less the zero point times each row's sum.
// CHECK: func.func @linear(
// CHECK: dense<[5, 9]> : tensor<2xsi32>
// CHECK: kiln.matmul
// CHECK-NOT: torch.aten.linear
// CHECK: return
func.func @linear(%x: !torch.vtensor<[3,2],si8>) -> !torch.vtensor<[3,2],f32> {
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
  return %y : !torch.vtensor<[3,2],f32>
}

// -----

// CHECK: a constant weight quantized by output
// CHECK: func.func @run_time_weight(
// CHECK: torch.aten.linear
func.func @run_time_weight(%x: !torch.vtensor<[3,2],si8>, %w: !torch.vtensor<[2,2],si8>) -> !torch.vtensor<[3,2],f32> {
  %low = torch.constant.int -128
  %high = torch.constant.int 127
  %int8 = torch.constant.int 1
  %b = torch.vtensor.literal(dense<[1.0, 2.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %xf_scale = torch.constant.float 0.5
  %xf_zero = torch.constant.int 1
  %xf = torch.operator "torch.quantized_decomposed.dequantize_per_tensor"(%x, %xf_scale, %xf_zero, %low, %high, %int8) : (!torch.vtensor<[3,2],si8>, !torch.float, !torch.int, !torch.int, !torch.int, !torch.int) -> !torch.vtensor<[3,2],f32>
  %wf_scale = torch.constant.float 0.25
  %wf_zero = torch.constant.int 0
  %wf = torch.operator "torch.quantized_decomposed.dequantize_per_tensor"(%w, %wf_scale, %wf_zero, %low, %high, %int8) : (!torch.vtensor<[2,2],si8>, !torch.float, !torch.int, !torch.int, !torch.int, !torch.int) -> !torch.vtensor<[2,2],f32>
  %y = torch.aten.linear %xf, %wf, %b : !torch.vtensor<[3,2],f32>, !torch.vtensor<[2,2],f32>, !torch.vtensor<[2],f32> -> !torch.vtensor<[3,2],f32>
  return %y : !torch.vtensor<[3,2],f32>
}

// -----

// CHECK: func.func @float_input(
// CHECK: torch.aten.linear
func.func @float_input(%xf: !torch.vtensor<[3,2],f32>) -> !torch.vtensor<[3,2],f32> {
  %low = torch.constant.int -128
  %high = torch.constant.int 127
  %int8 = torch.constant.int 1
  %w = torch.vtensor.literal(dense<[[1, 2], [3, 4]]> : tensor<2x2xsi8>) : !torch.vtensor<[2,2],si8>
  %b = torch.vtensor.literal(dense<[1.0, 2.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %wf_scale = torch.constant.float 0.25
  %wf_zero = torch.constant.int 0
  %wf = torch.operator "torch.quantized_decomposed.dequantize_per_tensor"(%w, %wf_scale, %wf_zero, %low, %high, %int8) : (!torch.vtensor<[2,2],si8>, !torch.float, !torch.int, !torch.int, !torch.int, !torch.int) -> !torch.vtensor<[2,2],f32>
  %y = torch.aten.linear %xf, %wf, %b : !torch.vtensor<[3,2],f32>, !torch.vtensor<[2,2],f32>, !torch.vtensor<[2],f32> -> !torch.vtensor<[3,2],f32>
  return %y : !torch.vtensor<[3,2],f32>
}
