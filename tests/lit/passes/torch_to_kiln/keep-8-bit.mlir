// RUN: kiln opt %s --pass keep-8-bit | filecheck %s

// CHECK: func.func @copy(
// CHECK: torch.aten.clone
// CHECK-SAME: -> !torch.vtensor<[3,2],si8>
// CHECK: dequantize_per_tensor
func.func @copy(%x: !torch.vtensor<[3,2],si8>) -> !torch.vtensor<[3,2],f32> {
  %low = torch.constant.int -128
  %high = torch.constant.int 127
  %int8 = torch.constant.int 1
  %xf_scale = torch.constant.float 0.5
  %xf_zero = torch.constant.int 1
  %xf = torch.operator "torch.quantized_decomposed.dequantize_per_tensor"(%x, %xf_scale, %xf_zero, %low, %high, %int8) : (!torch.vtensor<[3,2],si8>, !torch.float, !torch.int, !torch.int, !torch.int, !torch.int) -> !torch.vtensor<[3,2],f32>
  %none = torch.constant.none
  %y = torch.aten.clone %xf, %none : !torch.vtensor<[3,2],f32>, !torch.none -> !torch.vtensor<[3,2],f32>
  return %y : !torch.vtensor<[3,2],f32>
}

// -----

// CHECK: func.func @arithmetic(
// CHECK: dequantize_per_tensor
// CHECK: torch.aten.tanh
func.func @arithmetic(%x: !torch.vtensor<[3,2],si8>) -> !torch.vtensor<[3,2],f32> {
  %low = torch.constant.int -128
  %high = torch.constant.int 127
  %int8 = torch.constant.int 1
  %xf_scale = torch.constant.float 0.5
  %xf_zero = torch.constant.int 1
  %xf = torch.operator "torch.quantized_decomposed.dequantize_per_tensor"(%x, %xf_scale, %xf_zero, %low, %high, %int8) : (!torch.vtensor<[3,2],si8>, !torch.float, !torch.int, !torch.int, !torch.int, !torch.int) -> !torch.vtensor<[3,2],f32>
  %y = torch.aten.tanh %xf : !torch.vtensor<[3,2],f32> -> !torch.vtensor<[3,2],f32>
  return %y : !torch.vtensor<[3,2],f32>
}
