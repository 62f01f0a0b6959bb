// RUN: kiln opt %s --pass raise,decompose-batch-norm | filecheck %s

// CHECK: func.func @scale_and_shift(
// CHECK: kiln.map
// CHECK-NOT: math.sqrt
// CHECK: arith.mulf
// CHECK: arith.addf
// CHECK-NOT: kiln.batch_norm
// CHECK: return
func.func @scale_and_shift(%x: !torch.vtensor<[3,2],f32>) -> (!torch.vtensor<[3,2],f32>) {
  %mean = torch.vtensor.literal(dense<[1.0, 2.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %var = torch.vtensor.literal(dense<[4.0, 16.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %gamma = torch.vtensor.literal(dense<[1.0, 2.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %beta = torch.vtensor.literal(dense<[0.0, 5.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %float0_1 = torch.constant.float 1.000000e-01
  %float0_0 = torch.constant.float 0.000000e+00
  %n, %m, %v = torch.operator "torch.aten._native_batch_norm_legit_no_training"(%x, %gamma, %beta, %mean, %var, %float0_1, %float0_0) : (!torch.vtensor<[3,2],f32>, !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32>, !torch.float, !torch.float) -> (!torch.vtensor<[3,2],f32>, !torch.vtensor<[0],f32>, !torch.vtensor<[0],f32>)
  return %n : !torch.vtensor<[3,2],f32>
}

// -----

// CHECK: func.func @run_time_statistics(
// CHECK: kiln.map
// CHECK: math.sqrt
// CHECK: return
func.func @run_time_statistics(%x: !torch.vtensor<[3,2],f32>, %given: !torch.vtensor<[2],f32>) -> (!torch.vtensor<[3,2],f32>) {
  %mean = torch.vtensor.literal(dense<[1.0, 2.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %var = torch.vtensor.literal(dense<[4.0, 16.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %gamma = torch.vtensor.literal(dense<[1.0, 2.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %beta = torch.vtensor.literal(dense<[0.0, 5.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %float0_1 = torch.constant.float 1.000000e-01
  %float0_0 = torch.constant.float 0.000000e+00
  %n, %m, %v = torch.operator "torch.aten._native_batch_norm_legit_no_training"(%x, %gamma, %beta, %given, %var, %float0_1, %float0_0) : (!torch.vtensor<[3,2],f32>, !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32>, !torch.float, !torch.float) -> (!torch.vtensor<[3,2],f32>, !torch.vtensor<[0],f32>, !torch.vtensor<[0],f32>)
  return %n : !torch.vtensor<[3,2],f32>
}
