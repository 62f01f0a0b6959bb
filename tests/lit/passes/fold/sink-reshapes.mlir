// RUN: kiln opt %s --pass raise,sink-reshapes | filecheck %s

// CHECK: func.func @after_matmul(
// CHECK: kiln.matmul
// CHECK: kiln.map
// CHECK: kiln.reshape
// CHECK: return
func.func @after_matmul(%x: !torch.vtensor<[6,8],f32>, %w: !torch.vtensor<[8,8],f32>) -> (!torch.vtensor<[2,3,8],f32>) {
  %p = "torch.aten.mm"(%x, %w) : (!torch.vtensor<[6,8],f32>, !torch.vtensor<[8,8],f32>) -> !torch.vtensor<[6,8],f32>
  %int2 = torch.constant.int 2
  %int3 = torch.constant.int 3
  %int8 = torch.constant.int 8
  %list_2_3_8 = torch.prim.ListConstruct %int2, %int3, %int8 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %v = "torch.aten.view"(%p, %list_2_3_8) : (!torch.vtensor<[6,8],f32>, !torch.list<int>) -> !torch.vtensor<[2,3,8],f32>
  %y = "torch.aten.relu"(%v) : (!torch.vtensor<[2,3,8],f32>) -> !torch.vtensor<[2,3,8],f32>
  return %y : !torch.vtensor<[2,3,8],f32>
}

// -----

// CHECK: func.func @partial_broadcast_stays(
// CHECK: kiln.matmul
// CHECK: kiln.reshape
// CHECK: kiln.map
// CHECK: return
func.func @partial_broadcast_stays(%x: !torch.vtensor<[6,8],f32>, %w: !torch.vtensor<[8,8],f32>, %b: !torch.vtensor<[3,8],f32>) -> (!torch.vtensor<[2,3,8],f32>) {
  %p = "torch.aten.mm"(%x, %w) : (!torch.vtensor<[6,8],f32>, !torch.vtensor<[8,8],f32>) -> !torch.vtensor<[6,8],f32>
  %int2 = torch.constant.int 2
  %int3 = torch.constant.int 3
  %int8 = torch.constant.int 8
  %list_2_3_8 = torch.prim.ListConstruct %int2, %int3, %int8 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %v = "torch.aten.view"(%p, %list_2_3_8) : (!torch.vtensor<[6,8],f32>, !torch.list<int>) -> !torch.vtensor<[2,3,8],f32>
  %int1 = torch.constant.int 1
  %y = "torch.aten.add.Tensor"(%v, %b, %int1) : (!torch.vtensor<[2,3,8],f32>, !torch.vtensor<[3,8],f32>, !torch.int) -> !torch.vtensor<[2,3,8],f32>
  return %y : !torch.vtensor<[2,3,8],f32>
}
