// RUN: kiln opt %s --pass raise,protect-scatters | filecheck %s

// CHECK: func.func @read_later_through_a_view(
// CHECK: label = "copy"
// CHECK: kiln.scatter
func.func @read_later_through_a_view(%x: !torch.vtensor<[4,8],f32>, %i: !torch.vtensor<[1],si64>, %u: !torch.vtensor<[1,8],f32>) -> (!torch.vtensor<[4,8],f32>, !torch.vtensor<[32],f32>) {
  %int0 = torch.constant.int 0
  %int32 = torch.constant.int 32
  %shape = torch.prim.ListConstruct %int32 : (!torch.int) -> !torch.list<int>
  %flat = torch.aten.view %x, %shape : !torch.vtensor<[4,8],f32>, !torch.list<int> -> !torch.vtensor<[32],f32>
  %y = torch.operator "torch.aten.index_copy"(%x, %int0, %i, %u) : (!torch.vtensor<[4,8],f32>, !torch.int, !torch.vtensor<[1],si64>, !torch.vtensor<[1,8],f32>) -> !torch.vtensor<[4,8],f32>
  return %y, %flat : !torch.vtensor<[4,8],f32>, !torch.vtensor<[32],f32>
}

// -----

// CHECK: func.func @read_by_nothing_else(
// CHECK-NOT: label = "copy"
// CHECK: kiln.scatter
func.func @read_by_nothing_else(%x: !torch.vtensor<[4,8],f32>, %i: !torch.vtensor<[1],si64>, %u: !torch.vtensor<[1,8],f32>) -> (!torch.vtensor<[4,8],f32>, !torch.vtensor<[1,8],f32>) {
  %int0 = torch.constant.int 0
  %y = torch.operator "torch.aten.index_copy"(%x, %int0, %i, %u) : (!torch.vtensor<[4,8],f32>, !torch.int, !torch.vtensor<[1],si64>, !torch.vtensor<[1,8],f32>) -> !torch.vtensor<[4,8],f32>
  return %y, %u : !torch.vtensor<[4,8],f32>, !torch.vtensor<[1,8],f32>
}

// -----

// CHECK: func.func @updated_from_itself(
// CHECK: [[ROW:%[0-9]+]] = "kiln.map"
// CHECK: shape = "1; 8", stored = true
// CHECK: "kiln.scatter"(%arg0, {{.*}}, [[ROW]])
func.func @updated_from_itself(%x: !torch.vtensor<[4,8],f32>, %i: !torch.vtensor<[1],si64>) -> !torch.vtensor<[4,8],f32> {
  %u = "kiln.slice"(%x) {axis = 0, start = "1", step = 1} : (!torch.vtensor<[4,8],f32>) -> !torch.vtensor<[1,8],f32>
  %y = "kiln.scatter"(%x, %i, %u) {distinct = false, grouped = false, kind = "replace"} : (!torch.vtensor<[4,8],f32>, !torch.vtensor<[1],si64>, !torch.vtensor<[1,8],f32>) -> !torch.vtensor<[4,8],f32>
  return %y : !torch.vtensor<[4,8],f32>
}
