// RUN: kiln opt %s --verify-each --pass raise,scan-logarithms | filecheck %s

// CHECK: func.func @logarithms(
// CHECK-NOT: kiln.scan
// CHECK: label = "logcumsumexp"
// CHECK-NOT: kiln.scan
// CHECK: return
func.func @logarithms(%x: !torch.vtensor<[900],f32>) -> !torch.vtensor<[900],f32> {
  %int0 = torch.constant.int 0
  %y = "torch.aten.logcumsumexp"(%x, %int0) : (!torch.vtensor<[900],f32>, !torch.int) -> !torch.vtensor<[900],f32>
  return %y : !torch.vtensor<[900],f32>
}

// -----

// CHECK: func.func @sum(
// CHECK: kiln.scan
// CHECK: return
func.func @sum(%x: !torch.vtensor<[900],f32>) -> !torch.vtensor<[900],f32> {
  %int0 = torch.constant.int 0
  %none = torch.constant.none
  %y = "torch.aten.cumsum"(%x, %int0, %none) : (!torch.vtensor<[900],f32>, !torch.int, !torch.none) -> !torch.vtensor<[900],f32>
  return %y : !torch.vtensor<[900],f32>
}
