// RUN: kiln opt %s --pass raise,check-input-ranges | filecheck %s

// Here only the first input counts as calibrated.
// CHECK: func.func @calibrated(
// CHECK: input '0' holds a NaN, or values well outside -1 to 1
// CHECK-NOT: kiln.check
// CHECK: return
func.func @calibrated(%x: !torch.vtensor<[3,4],f32>, %y: !torch.vtensor<[3,4],f32>) -> !torch.vtensor<[3,4],f32> {
  return %y : !torch.vtensor<[3,4],f32>
}

// -----

// CHECK: func.func @empty(
// CHECK-NOT: kiln.check
// CHECK: return
func.func @empty(%x: !torch.vtensor<[0,4],f32>) -> !torch.vtensor<[0,4],f32> {
  return %x : !torch.vtensor<[0,4],f32>
}
