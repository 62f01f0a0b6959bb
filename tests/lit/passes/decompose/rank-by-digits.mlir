// RUN: kiln opt %s --verify-each --pass raise,rank-by-digits | filecheck %s

// CHECK: func.func @long(
// CHECK-NOT: kiln.order
// CHECK: scf.for
// CHECK: kiln.scan
// CHECK: kiln.scatter
// CHECK: return
func.func @long(%x: !torch.vtensor<[9000],f32>) -> !torch.vtensor<[9000],si64> {
  %int0 = torch.constant.int 0
  %false = torch.constant.bool false
  %v, %y = "torch.aten.sort"(%x, %int0, %false) : (!torch.vtensor<[9000],f32>, !torch.int, !torch.bool) -> (!torch.vtensor<[9000],f32>, !torch.vtensor<[9000],si64>)
  return %y : !torch.vtensor<[9000],si64>
}

// -----

// CHECK: func.func @short(
// CHECK: kiln.order
// CHECK-NOT: scf.for
// CHECK: return
func.func @short(%x: !torch.vtensor<[800],f32>) -> !torch.vtensor<[800],si64> {
  %int0 = torch.constant.int 0
  %false = torch.constant.bool false
  %v, %y = "torch.aten.sort"(%x, %int0, %false) : (!torch.vtensor<[800],f32>, !torch.int, !torch.bool) -> (!torch.vtensor<[800],f32>, !torch.vtensor<[800],si64>)
  return %y : !torch.vtensor<[800],si64>
}
