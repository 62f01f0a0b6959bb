// RUN: kiln opt %s --verify-each --pass raise,scan-in-blocks | filecheck %s

// CHECK: func.func @sum(
// CHECK-NOT: kiln.scan
// CHECK: label = "cumsum"
// CHECK-NOT: kiln.scan
// CHECK: return
func.func @sum(%x: !torch.vtensor<[900],f32>) -> !torch.vtensor<[900],f32> {
  %int0 = torch.constant.int 0
  %none = torch.constant.none
  %y = "torch.aten.cumsum"(%x, %int0, %none) : (!torch.vtensor<[900],f32>, !torch.int, !torch.none) -> !torch.vtensor<[900],f32>
  return %y : !torch.vtensor<[900],f32>
}

// -----

// CHECK: func.func @no_scan(
// CHECK-NOT: kiln.reduce
// CHECK: return
func.func @no_scan(%x: !torch.vtensor<[900],f32>) -> !torch.vtensor<[900],f32> {
  %y = torch.aten.exp %x : !torch.vtensor<[900],f32> -> !torch.vtensor<[900],f32>
  return %y : !torch.vtensor<[900],f32>
}
