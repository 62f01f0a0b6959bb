// RUN: kiln opt %s --pass raise,fuse-elementwise,fuse-epilogues,merge-matmuls | filecheck %s

// CHECK: func.func @projections(
// CHECK: kiln.matmul
// CHECK: -> !torch.vtensor<[3,4],f32>
// CHECK-NOT: kiln.matmul
// CHECK: kiln.slice
// CHECK: kiln.slice
// CHECK-NOT: kiln.matmul
// CHECK: return
func.func @projections(%x: !torch.vtensor<[3,2],f32>) -> (!torch.vtensor<[3,2],f32>, !torch.vtensor<[3,2],f32>) {
  %wa = torch.vtensor.literal(dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf32>) : !torch.vtensor<[2,2],f32>
  %wb = torch.vtensor.literal(dense<[[5.0, 6.0], [7.0, 8.0]]> : tensor<2x2xf32>) : !torch.vtensor<[2,2],f32>
  %none = torch.constant.none
  %q = "torch.aten.linear"(%x, %wa, %none) : (!torch.vtensor<[3,2],f32>, !torch.vtensor<[2,2],f32>, !torch.none) -> !torch.vtensor<[3,2],f32>
  %k = "torch.aten.linear"(%x, %wb, %none) : (!torch.vtensor<[3,2],f32>, !torch.vtensor<[2,2],f32>, !torch.none) -> !torch.vtensor<[3,2],f32>
  return %q, %k : !torch.vtensor<[3,2],f32>, !torch.vtensor<[3,2],f32>
}

// -----

// CHECK: func.func @gate_and_up(
// CHECK: kiln.matmul
// CHECK: math.exp
// CHECK: parts = 2
// CHECK-NOT: kiln.matmul
// CHECK: return
func.func @gate_and_up(%x: !torch.vtensor<[3,2],f32>) -> (!torch.vtensor<[3,2],f32>) {
  %wa = torch.vtensor.literal(dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf32>) : !torch.vtensor<[2,2],f32>
  %wb = torch.vtensor.literal(dense<[[5.0, 6.0], [7.0, 8.0]]> : tensor<2x2xf32>) : !torch.vtensor<[2,2],f32>
  %none = torch.constant.none
  %g = "torch.aten.linear"(%x, %wa, %none) : (!torch.vtensor<[3,2],f32>, !torch.vtensor<[2,2],f32>, !torch.none) -> !torch.vtensor<[3,2],f32>
  %s = "torch.aten.silu"(%g) : (!torch.vtensor<[3,2],f32>) -> !torch.vtensor<[3,2],f32>
  %u = "torch.aten.linear"(%x, %wb, %none) : (!torch.vtensor<[3,2],f32>, !torch.vtensor<[2,2],f32>, !torch.none) -> !torch.vtensor<[3,2],f32>
  %y = "torch.aten.mul.Tensor"(%s, %u) : (!torch.vtensor<[3,2],f32>, !torch.vtensor<[3,2],f32>) -> !torch.vtensor<[3,2],f32>
  return %y : !torch.vtensor<[3,2],f32>
}

// -----

// CHECK: func.func @other_input(
// CHECK: kiln.matmul
// CHECK: kiln.matmul
// CHECK: return
func.func @other_input(%x: !torch.vtensor<[3,2],f32>, %z: !torch.vtensor<[3,2],f32>) -> (!torch.vtensor<[3,2],f32>, !torch.vtensor<[3,2],f32>) {
  %wa = torch.vtensor.literal(dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf32>) : !torch.vtensor<[2,2],f32>
  %wb = torch.vtensor.literal(dense<[[5.0, 6.0], [7.0, 8.0]]> : tensor<2x2xf32>) : !torch.vtensor<[2,2],f32>
  %none = torch.constant.none
  %q = "torch.aten.linear"(%x, %wa, %none) : (!torch.vtensor<[3,2],f32>, !torch.vtensor<[2,2],f32>, !torch.none) -> !torch.vtensor<[3,2],f32>
  %k = "torch.aten.linear"(%z, %wb, %none) : (!torch.vtensor<[3,2],f32>, !torch.vtensor<[2,2],f32>, !torch.none) -> !torch.vtensor<[3,2],f32>
  return %q, %k : !torch.vtensor<[3,2],f32>, !torch.vtensor<[3,2],f32>
}

// -----

// CHECK: func.func @run_time_weight(
// CHECK: kiln.matmul
// CHECK: kiln.matmul
// CHECK: return
func.func @run_time_weight(%x: !torch.vtensor<[3,2],f32>, %w: !torch.vtensor<[2,2],f32>) -> (!torch.vtensor<[3,2],f32>, !torch.vtensor<[3,2],f32>) {
  %wa = torch.vtensor.literal(dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf32>) : !torch.vtensor<[2,2],f32>
  %wb = torch.vtensor.literal(dense<[[5.0, 6.0], [7.0, 8.0]]> : tensor<2x2xf32>) : !torch.vtensor<[2,2],f32>
  %none = torch.constant.none
  %q = "torch.aten.linear"(%x, %wa, %none) : (!torch.vtensor<[3,2],f32>, !torch.vtensor<[2,2],f32>, !torch.none) -> !torch.vtensor<[3,2],f32>
  %k = "torch.aten.linear"(%x, %w, %none) : (!torch.vtensor<[3,2],f32>, !torch.vtensor<[2,2],f32>, !torch.none) -> !torch.vtensor<[3,2],f32>
  return %q, %k : !torch.vtensor<[3,2],f32>, !torch.vtensor<[3,2],f32>
}
