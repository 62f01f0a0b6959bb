// RUN: kiln opt %s --pass decompose-shuffles | filecheck %s

// CHECK: func.func @shuffle(
// CHECK: kiln.reshape
// CHECK: order = array<i64: 0, 1, 4, 2, 5, 3>
// CHECK: kiln.reshape
// CHECK: return
func.func @shuffle(%x: !torch.vtensor<[1,8,3,5],f32>) -> (!torch.vtensor<[1,2,6,10],f32>) {
  %int2 = torch.constant.int 2
  %y = "torch.aten.pixel_shuffle"(%x, %int2) : (!torch.vtensor<[1,8,3,5],f32>, !torch.int) -> !torch.vtensor<[1,2,6,10],f32>
  return %y : !torch.vtensor<[1,2,6,10],f32>
}

// -----

// CHECK: func.func @unshuffle(
// CHECK: kiln.reshape
// CHECK: order = array<i64: 0, 2, 4, 1, 3>
// CHECK: kiln.reshape
// CHECK: return
func.func @unshuffle(%x: !torch.vtensor<[2,6,10],f32>) -> (!torch.vtensor<[8,3,5],f32>) {
  %int2 = torch.constant.int 2
  %y = "torch.aten.pixel_unshuffle"(%x, %int2) : (!torch.vtensor<[2,6,10],f32>, !torch.int) -> !torch.vtensor<[8,3,5],f32>
  return %y : !torch.vtensor<[8,3,5],f32>
}

// -----

// CHECK: func.func @channel_shuffle_stays(
// CHECK: torch.aten.channel_shuffle
// CHECK: return
func.func @channel_shuffle_stays(%x: !torch.vtensor<[1,4,2,2],f32>) -> (!torch.vtensor<[1,4,2,2],f32>) {
  %int2 = torch.constant.int 2
  %y = "torch.aten.channel_shuffle"(%x, %int2) : (!torch.vtensor<[1,4,2,2],f32>, !torch.int) -> !torch.vtensor<[1,4,2,2],f32>
  return %y : !torch.vtensor<[1,4,2,2],f32>
}
