// RUN: kiln opt %s --verify-each --pass sort-scatters --remarks | filecheck %s

// CHECK: func.func @long(
// CHECK: scf.for
// CHECK: "kiln.scatter"(%arg0, {{.*}}grouped = true
func.func @long(%x: !torch.vtensor<[90,8],f32>, %i: !torch.vtensor<[5000],si64>, %u: !torch.vtensor<[5000,8],f32>) -> !torch.vtensor<[90,8],f32> {
  %y = "kiln.scatter"(%x, %i, %u) {distinct = false, grouped = false, kind = "sum"} : (!torch.vtensor<[90,8],f32>, !torch.vtensor<[5000],si64>, !torch.vtensor<[5000,8],f32>) -> !torch.vtensor<[90,8],f32>
  return %y : !torch.vtensor<[90,8],f32>
}

// -----

// CHECK: it has few updates
// CHECK: func.func @short(
// CHECK-NEXT: "kiln.scatter"(%arg0, %arg1, %arg2)
func.func @short(%x: !torch.vtensor<[90,8],f32>, %i: !torch.vtensor<[500],si64>, %u: !torch.vtensor<[500,8],f32>) -> !torch.vtensor<[90,8],f32> {
  %y = "kiln.scatter"(%x, %i, %u) {distinct = false, grouped = false, kind = "sum"} : (!torch.vtensor<[90,8],f32>, !torch.vtensor<[500],si64>, !torch.vtensor<[500,8],f32>) -> !torch.vtensor<[90,8],f32>
  return %y : !torch.vtensor<[90,8],f32>
}

// -----

// CHECK: func.func @distinct(
// CHECK-NEXT: "kiln.scatter"(%arg0, %arg1, %arg2)
func.func @distinct(%x: !torch.vtensor<[9000,8],f32>, %i: !torch.vtensor<[5000],si64>, %u: !torch.vtensor<[5000,8],f32>) -> !torch.vtensor<[9000,8],f32> {
  %y = "kiln.scatter"(%x, %i, %u) {distinct = true, grouped = false, kind = "sum"} : (!torch.vtensor<[9000,8],f32>, !torch.vtensor<[5000],si64>, !torch.vtensor<[5000,8],f32>) -> !torch.vtensor<[9000,8],f32>
  return %y : !torch.vtensor<[9000,8],f32>
}
