// RUN: kiln opt %s --cpu x86-64-v3 --pass raise,fold,fuse,lower-cpu --remarks | filecheck %s

// CHECK: sym_name = "matmul_0"
// CHECK: vector.fma
// CHECK-SAME: vector<8xf32>
// CHECK-NOT: sym_name = "matmul_1"
// CHECK: func.func @same_kernel_once(
// CHECK: @matmul_0::@matmul_0
// CHECK: @matmul_0::@matmul_0
// CHECK: return
func.func @same_kernel_once(%x: !torch.vtensor<[6,4],f32>) -> (!torch.vtensor<[6,4],f32>) {
  %w = torch.vtensor.literal(dense<2.0> : tensor<4x4xf32>) : !torch.vtensor<[4,4],f32>
  %a = "torch.aten.mm"(%x, %w) : (!torch.vtensor<[6,4],f32>, !torch.vtensor<[4,4],f32>) -> !torch.vtensor<[6,4],f32>
  %y = "torch.aten.mm"(%a, %w) : (!torch.vtensor<[6,4],f32>, !torch.vtensor<[4,4],f32>) -> !torch.vtensor<[6,4],f32>
  return %y : !torch.vtensor<[6,4],f32>
}

// -----

// CHECK: there is no kernel for f64
// CHECK: func.func @no_kernel_for_f64(
// CHECK: linalg.generic
// CHECK: return
func.func @no_kernel_for_f64(%x: !torch.vtensor<[6,4],f64>, %w: !torch.vtensor<[4,4],f64>) -> (!torch.vtensor<[6,4],f64>) {
  %y = "torch.aten.mm"(%x, %w) : (!torch.vtensor<[6,4],f64>, !torch.vtensor<[4,4],f64>) -> !torch.vtensor<[6,4],f64>
  return %y : !torch.vtensor<[6,4],f64>
}
