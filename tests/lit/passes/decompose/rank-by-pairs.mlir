// RUN: kiln opt %s --pass raise,rank-short-rows | filecheck %s

// CHECK: func.func @short(
// CHECK-NOT: kiln.order
// CHECK: label = "sort"
// CHECK: kiln.scatter
// CHECK: return
func.func @short(%x: !torch.vtensor<[8],f32>) -> (!torch.vtensor<[8],si64>) {
  %int0 = torch.constant.int 0
  %false = torch.constant.bool false
  %y, %i = "torch.aten.sort"(%x, %int0, %false) : (!torch.vtensor<[8],f32>, !torch.int, !torch.bool) -> (!torch.vtensor<[8],f32>, !torch.vtensor<[8],si64>)
  return %i : !torch.vtensor<[8],si64>
}

// -----

// CHECK: func.func @long(
// CHECK: kiln.order
// CHECK-NOT: kiln.scatter
// CHECK: return
func.func @long(%x: !torch.vtensor<[800],f32>) -> (!torch.vtensor<[800],si64>) {
  %int0 = torch.constant.int 0
  %false = torch.constant.bool false
  %y, %i = "torch.aten.sort"(%x, %int0, %false) : (!torch.vtensor<[800],f32>, !torch.int, !torch.bool) -> (!torch.vtensor<[800],f32>, !torch.vtensor<[800],si64>)
  return %i : !torch.vtensor<[800],si64>
}
