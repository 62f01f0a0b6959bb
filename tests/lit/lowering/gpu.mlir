// RUN: kiln opt %s --pass raise,fold,fuse,lower-gpu | filecheck %s

// CHECK: gpu.shuffle
// CHECK: gpu.barrier
// CHECK: func.func @columns(
// CHECK-NOT: linalg.generic
// CHECK: return
func.func @columns(%x: !torch.vtensor<[64,256],f32>) -> !torch.vtensor<[64,256],f32> {
  %axis = torch.constant.int 0
  %false = torch.constant.bool false
  %y = torch.aten._softmax %x, %axis, %false : !torch.vtensor<[64,256],f32>, !torch.int, !torch.bool -> !torch.vtensor<[64,256],f32>
  return %y : !torch.vtensor<[64,256],f32>
}

// -----

// Whole rows are left to IREE.
// CHECK-NOT: gpu.shuffle
// CHECK: func.func @rows(
// CHECK: flow.dispatch.region
func.func @rows(%x: !torch.vtensor<[64,256],f32>) -> !torch.vtensor<[64,256],f32> {
  %axis = torch.constant.int 1
  %false = torch.constant.bool false
  %y = torch.aten._softmax %x, %axis, %false : !torch.vtensor<[64,256],f32>, !torch.int, !torch.bool -> !torch.vtensor<[64,256],f32>
  return %y : !torch.vtensor<[64,256],f32>
}
