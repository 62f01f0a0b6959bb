// RUN: kiln opt %s --pass raise,gathered-products | filecheck %s

// CHECK: func.func @by_vectors(
// CHECK-NOT: kiln.matmul
// CHECK: label = "matmul"
// CHECK: return
func.func @by_vectors(%w: !torch.vtensor<[5,8,4],f32>, %i: !torch.vtensor<[3],si64>, %x: !torch.vtensor<[3,4,1],f32>) -> (!torch.vtensor<[3,8,1],f32>) {
  %axis = torch.constant.int 0
  %g = "torch.aten.index_select"(%w, %axis, %i) : (!torch.vtensor<[5,8,4],f32>, !torch.int, !torch.vtensor<[3],si64>) -> !torch.vtensor<[3,8,4],f32>
  %y = "torch.aten.bmm"(%g, %x) : (!torch.vtensor<[3,8,4],f32>, !torch.vtensor<[3,4,1],f32>) -> !torch.vtensor<[3,8,1],f32>
  return %y : !torch.vtensor<[3,8,1],f32>
}

// -----

// CHECK: func.func @by_matrices(
// CHECK: kiln.matmul
// CHECK: return
func.func @by_matrices(%w: !torch.vtensor<[5,8,4],f32>, %i: !torch.vtensor<[3],si64>, %x: !torch.vtensor<[3,4,2],f32>) -> (!torch.vtensor<[3,8,2],f32>) {
  %axis = torch.constant.int 0
  %g = "torch.aten.index_select"(%w, %axis, %i) : (!torch.vtensor<[5,8,4],f32>, !torch.int, !torch.vtensor<[3],si64>) -> !torch.vtensor<[3,8,4],f32>
  %y = "torch.aten.bmm"(%g, %x) : (!torch.vtensor<[3,8,4],f32>, !torch.vtensor<[3,4,2],f32>) -> !torch.vtensor<[3,8,2],f32>
  return %y : !torch.vtensor<[3,8,2],f32>
}

// -----

// CHECK: func.func @returned_too(
// CHECK: kiln.matmul
// CHECK: return
func.func @returned_too(%w: !torch.vtensor<[5,8,4],f32>, %i: !torch.vtensor<[3],si64>, %x: !torch.vtensor<[3,4,1],f32>) -> (!torch.vtensor<[3,8,1],f32>, !torch.vtensor<[3,8,4],f32>) {
  %axis = torch.constant.int 0
  %g = "torch.aten.index_select"(%w, %axis, %i) : (!torch.vtensor<[5,8,4],f32>, !torch.int, !torch.vtensor<[3],si64>) -> !torch.vtensor<[3,8,4],f32>
  %y = "torch.aten.bmm"(%g, %x) : (!torch.vtensor<[3,8,4],f32>, !torch.vtensor<[3,4,1],f32>) -> !torch.vtensor<[3,8,1],f32>
  return %y, %g : !torch.vtensor<[3,8,1],f32>, !torch.vtensor<[3,8,4],f32>
}
