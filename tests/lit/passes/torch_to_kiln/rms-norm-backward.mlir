// RUN: kiln opt %s --pass convert-rms-norm-backward | filecheck %s

// CHECK: func.func @both(
// CHECK: axes = array<i64: 1>
// CHECK: axes = array<i64: 0, 1>
// CHECK-NOT: kiln.map
// CHECK: return
func.func @both(%g: !torch.vtensor<[2,8],f32>, %x: !torch.vtensor<[2,8],f32>, %r: !torch.vtensor<[2,1],f32>, %w: !torch.vtensor<[8],f32>) -> (!torch.vtensor<[2,8],f32>, !torch.vtensor<[8],f32>) {
  %int8 = torch.constant.int 8
  %list_8 = torch.prim.ListConstruct %int8 : (!torch.int) -> !torch.list<int>
  %true = torch.constant.bool true
  %list_true_true = torch.prim.ListConstruct %true, %true : (!torch.bool, !torch.bool) -> !torch.list<bool>
  %dx, %dw = torch.operator "torch.aten._fused_rms_norm_backward"(%g, %x, %list_8, %r, %w, %list_true_true) : (!torch.vtensor<[2,8],f32>, !torch.vtensor<[2,8],f32>, !torch.list<int>, !torch.vtensor<[2,1],f32>, !torch.vtensor<[8],f32>, !torch.list<bool>) -> (!torch.vtensor<[2,8],f32>, !torch.vtensor<[8],f32>)
  return %dx, %dw : !torch.vtensor<[2,8],f32>, !torch.vtensor<[8],f32>
}

// -----

// CHECK: func.func @frozen_weight(
// CHECK: kiln.map
// CHECK-NOT: kiln.map
// CHECK: return
func.func @frozen_weight(%g: !torch.vtensor<[2,8],f32>, %x: !torch.vtensor<[2,8],f32>, %r: !torch.vtensor<[2,1],f32>, %w: !torch.vtensor<[8],f32>) -> (!torch.vtensor<[2,8],f32>) {
  %int8 = torch.constant.int 8
  %list_8 = torch.prim.ListConstruct %int8 : (!torch.int) -> !torch.list<int>
  %true = torch.constant.bool true
  %false = torch.constant.bool false
  %list_true_false = torch.prim.ListConstruct %true, %false : (!torch.bool, !torch.bool) -> !torch.list<bool>
  %dx, %dw = torch.operator "torch.aten._fused_rms_norm_backward"(%g, %x, %list_8, %r, %w, %list_true_false) : (!torch.vtensor<[2,8],f32>, !torch.vtensor<[2,8],f32>, !torch.list<int>, !torch.vtensor<[2,1],f32>, !torch.vtensor<[8],f32>, !torch.list<bool>) -> (!torch.vtensor<[2,8],f32>, !torch.vtensor<[8],f32>)
  return %dx : !torch.vtensor<[2,8],f32>
}
