// RUN: kiln opt %s --pass raise,widen-operands | filecheck %s

// CHECK: func.func @half(
// CHECK: arith.extf
// CHECK: (!torch.vtensor<[4,4],f32>, !torch.vtensor<[4,4],f16>) -> !torch.vtensor<[4,4],f16>
func.func @half(%x: !torch.vtensor<[4,4],f16>) -> !torch.vtensor<[4,4],f16> {
  %y = torch.aten.mm %x, %x : !torch.vtensor<[4,4],f16>, !torch.vtensor<[4,4],f16> -> !torch.vtensor<[4,4],f16>
  return %y : !torch.vtensor<[4,4],f16>
}

// -----

// CHECK: func.func @single(
// CHECK-NOT: kiln.map
// CHECK: return
func.func @single(%x: !torch.vtensor<[4,4],f32>) -> !torch.vtensor<[4,4],f32> {
  %y = torch.aten.mm %x, %x : !torch.vtensor<[4,4],f32>, !torch.vtensor<[4,4],f32> -> !torch.vtensor<[4,4],f32>
  return %y : !torch.vtensor<[4,4],f32>
}
