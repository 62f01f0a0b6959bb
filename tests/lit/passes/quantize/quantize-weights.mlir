// RUN: kiln opt %s --pass raise,quantize-int8-weights | filecheck %s

// CHECK: func.func @constant_weight(
// CHECK: [32, -127], [127, 32]
// CHECK: kiln.matmul
// CHECK: arith.mulf
func.func @constant_weight(%xf: !torch.vtensor<[3,2],f32>) -> !torch.vtensor<[3,2],f32> {
  %wf = torch.vtensor.literal(dense<[[0.5, 2.0], [-4.0, 1.0]]> : tensor<2x2xf32>) : !torch.vtensor<[2,2],f32>
  %b = torch.vtensor.literal(dense<[1.0, 2.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %y = torch.aten.linear %xf, %wf, %b : !torch.vtensor<[3,2],f32>, !torch.vtensor<[2,2],f32>, !torch.vtensor<[2],f32> -> !torch.vtensor<[3,2],f32>
  return %y : !torch.vtensor<[3,2],f32>
}

// -----

// CHECK: func.func @run_time_weight(
// CHECK-NOT: si8
// CHECK: return
func.func @run_time_weight(%xf: !torch.vtensor<[3,2],f32>, %wf: !torch.vtensor<[2,2],f32>) -> !torch.vtensor<[3,2],f32> {
  %b = torch.vtensor.literal(dense<[1.0, 2.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %y = torch.aten.linear %xf, %wf, %b : !torch.vtensor<[3,2],f32>, !torch.vtensor<[2,2],f32>, !torch.vtensor<[2],f32> -> !torch.vtensor<[3,2],f32>
  return %y : !torch.vtensor<[3,2],f32>
}
