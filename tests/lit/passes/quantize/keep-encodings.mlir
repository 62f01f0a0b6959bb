// RUN: kiln opt %s --pass raise,keep-encodings --remarks | filecheck %s

// CHECK: func.func @a_scale_for_each_output(
// CHECK-NOT: kiln.map
// CHECK: kiln.matmul
// CHECK: arith.mulf
// CHECK: [2,2],si8>
// CHECK: return
func.func @a_scale_for_each_output(%x: !torch.vtensor<[3,2],f32>) -> !torch.vtensor<[3,2],f32> {
  %q = torch.vtensor.literal(dense<[[1, -90], [7, 3]]> : tensor<2x2xsi8>) : !torch.vtensor<[2,2],si8>
  %s = torch.vtensor.literal(dense<[[0.5, 2.0]]> : tensor<1x2xf32>) : !torch.vtensor<[1,2],f32>
  %w = "torch.aten.mul.Tensor"(%q, %s) : (!torch.vtensor<[2,2],si8>, !torch.vtensor<[1,2],f32>) -> !torch.vtensor<[2,2],f32>
  %y = "torch.aten.mm"(%x, %w) : (!torch.vtensor<[3,2],f32>, !torch.vtensor<[2,2],f32>) -> !torch.vtensor<[3,2],f32>
  return %y : !torch.vtensor<[3,2],f32>
}

// -----

// CHECK: func.func @a_scale_for_each_weight(
// CHECK: kiln.map
// CHECK: kiln.matmul
// CHECK: return
func.func @a_scale_for_each_weight(%x: !torch.vtensor<[3,2],f32>) -> !torch.vtensor<[3,2],f32> {
  %q = torch.vtensor.literal(dense<[[1, -90], [7, 3]]> : tensor<2x2xsi8>) : !torch.vtensor<[2,2],si8>
  %s = torch.vtensor.literal(dense<[[0.5, 2.0], [1.0, 3.0]]> : tensor<2x2xf32>) : !torch.vtensor<[2,2],f32>
  %w = "torch.aten.mul.Tensor"(%q, %s) : (!torch.vtensor<[2,2],si8>, !torch.vtensor<[2,2],f32>) -> !torch.vtensor<[2,2],f32>
  %y = "torch.aten.mm"(%x, %w) : (!torch.vtensor<[3,2],f32>, !torch.vtensor<[2,2],f32>) -> !torch.vtensor<[3,2],f32>
  return %y : !torch.vtensor<[3,2],f32>
}
