// RUN: kiln opt %s --pass raise,channels-last | filecheck %s

// Through a ReLU, a residual add, a pool and a concatenation.
// CHECK: func.func @once_at_each_end(
// CHECK: kiln.transpose
// CHECK: kiln.conv
// CHECK-NOT: kiln.transpose
// CHECK: kiln.pool
// CHECK-NOT: kiln.transpose
// CHECK: kiln.concat
// CHECK: axis = 3
// CHECK: kiln.transpose
// CHECK-NOT: kiln.transpose
// CHECK: return
func.func @once_at_each_end(%x: !torch.vtensor<[1,2,4,4],f32>) -> (!torch.vtensor<[1,4,2,2],f32>) {
  %w = torch.vtensor.literal(dense<2.0> : tensor<2x2x1x1xf32>) : !torch.vtensor<[2,2,1,1],f32>
  %none = torch.constant.none
  %int1 = torch.constant.int 1
  %list_1_1 = torch.prim.ListConstruct %int1, %int1 : (!torch.int, !torch.int) -> !torch.list<int>
  %int0 = torch.constant.int 0
  %list_0_0 = torch.prim.ListConstruct %int0, %int0 : (!torch.int, !torch.int) -> !torch.list<int>
  %false = torch.constant.bool false
  %c = "torch.aten.convolution"(%x, %w, %none, %list_1_1, %list_0_0, %list_1_1, %false, %list_0_0, %int1) : (!torch.vtensor<[1,2,4,4],f32>, !torch.vtensor<[2,2,1,1],f32>, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int) -> !torch.vtensor<[1,2,4,4],f32>
  %r = "torch.aten.relu"(%c) : (!torch.vtensor<[1,2,4,4],f32>) -> !torch.vtensor<[1,2,4,4],f32>
  %d = "torch.aten.convolution"(%r, %w, %none, %list_1_1, %list_0_0, %list_1_1, %false, %list_0_0, %int1) : (!torch.vtensor<[1,2,4,4],f32>, !torch.vtensor<[2,2,1,1],f32>, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int) -> !torch.vtensor<[1,2,4,4],f32>
  %s = "torch.aten.add.Tensor"(%d, %r, %int1) : (!torch.vtensor<[1,2,4,4],f32>, !torch.vtensor<[1,2,4,4],f32>, !torch.int) -> !torch.vtensor<[1,2,4,4],f32>
  %int2 = torch.constant.int 2
  %list_2_2 = torch.prim.ListConstruct %int2, %int2 : (!torch.int, !torch.int) -> !torch.list<int>
  %p = "torch.aten.max_pool2d"(%s, %list_2_2, %list_2_2, %list_0_0, %list_1_1, %false) : (!torch.vtensor<[1,2,4,4],f32>, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool) -> !torch.vtensor<[1,2,2,2],f32>
  %q = "torch.aten.neg"(%p) : (!torch.vtensor<[1,2,2,2],f32>) -> !torch.vtensor<[1,2,2,2],f32>
  %list_p_q = torch.prim.ListConstruct %p, %q : (!torch.vtensor<[1,2,2,2],f32>, !torch.vtensor<[1,2,2,2],f32>) -> !torch.list<vtensor>
  %y = "torch.aten.cat"(%list_p_q, %int1) : (!torch.list<vtensor>, !torch.int) -> !torch.vtensor<[1,4,2,2],f32>
  return %y : !torch.vtensor<[1,4,2,2],f32>
}

// -----

// CHECK: func.func @group_norm(
// CHECK: kiln.conv
// CHECK-NOT: kiln.transpose
// CHECK: label = "group_norm"
// CHECK: kiln.transpose
// CHECK: return
func.func @group_norm(%x: !torch.vtensor<[1,1,4,4],f32>) -> (!torch.vtensor<[1,4,4,4],f32>) {
  %w = torch.vtensor.literal(dense<2.0> : tensor<4x1x1x1xf32>) : !torch.vtensor<[4,1,1,1],f32>
  %none = torch.constant.none
  %int1 = torch.constant.int 1
  %list_1_1 = torch.prim.ListConstruct %int1, %int1 : (!torch.int, !torch.int) -> !torch.list<int>
  %int0 = torch.constant.int 0
  %list_0_0 = torch.prim.ListConstruct %int0, %int0 : (!torch.int, !torch.int) -> !torch.list<int>
  %false = torch.constant.bool false
  %c = "torch.aten.convolution"(%x, %w, %none, %list_1_1, %list_0_0, %list_1_1, %false, %list_0_0, %int1) : (!torch.vtensor<[1,1,4,4],f32>, !torch.vtensor<[4,1,1,1],f32>, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int) -> !torch.vtensor<[1,4,4,4],f32>
  %int2 = torch.constant.int 2
  %float1eminus05 = torch.constant.float 1.000000e-05
  %y = "torch.aten.group_norm"(%c, %int2, %none, %none, %float1eminus05, %false) : (!torch.vtensor<[1,4,4,4],f32>, !torch.int, !torch.none, !torch.none, !torch.float, !torch.bool) -> !torch.vtensor<[1,4,4,4],f32>
  return %y : !torch.vtensor<[1,4,4,4],f32>
}

// -----

// A reshape that merges channels with pixels needs them in the original order.
// CHECK: func.func @flatten_stays(
// CHECK: kiln.conv
// CHECK: kiln.transpose
// CHECK: kiln.reshape
// CHECK: return
func.func @flatten_stays(%x: !torch.vtensor<[1,1,4,4],f32>) -> (!torch.vtensor<[1,32],f32>) {
  %w = torch.vtensor.literal(dense<[[[[2.0]]], [[[6.0]]]]> : tensor<2x1x1x1xf32>) : !torch.vtensor<[2,1,1,1],f32>
  %none = torch.constant.none
  %int1 = torch.constant.int 1
  %list_1_1 = torch.prim.ListConstruct %int1, %int1 : (!torch.int, !torch.int) -> !torch.list<int>
  %int0 = torch.constant.int 0
  %list_0_0 = torch.prim.ListConstruct %int0, %int0 : (!torch.int, !torch.int) -> !torch.list<int>
  %false = torch.constant.bool false
  %c = "torch.aten.convolution"(%x, %w, %none, %list_1_1, %list_0_0, %list_1_1, %false, %list_0_0, %int1) : (!torch.vtensor<[1,1,4,4],f32>, !torch.vtensor<[2,1,1,1],f32>, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int) -> !torch.vtensor<[1,2,4,4],f32>
  %int32 = torch.constant.int 32
  %list_1_32 = torch.prim.ListConstruct %int1, %int32 : (!torch.int, !torch.int) -> !torch.list<int>
  %y = "torch.aten.view"(%c, %list_1_32) : (!torch.vtensor<[1,2,4,4],f32>, !torch.list<int>) -> !torch.vtensor<[1,32],f32>
  return %y : !torch.vtensor<[1,32],f32>
}

// -----

// CHECK: func.func @outer_axes_stay(
// CHECK: kiln.transpose
// CHECK: kiln.map
// CHECK: return
func.func @outer_axes_stay(%x: !torch.vtensor<[2,3,4],f32>) -> (!torch.vtensor<[3,2,4],f32>) {
  %int1 = torch.constant.int 1
  %int0 = torch.constant.int 0
  %int2 = torch.constant.int 2
  %list_1_0_2 = torch.prim.ListConstruct %int1, %int0, %int2 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %t = "torch.aten.permute"(%x, %list_1_0_2) : (!torch.vtensor<[2,3,4],f32>, !torch.list<int>) -> !torch.vtensor<[3,2,4],f32>
  %y = "torch.aten.relu"(%t) : (!torch.vtensor<[3,2,4],f32>) -> !torch.vtensor<[3,2,4],f32>
  return %y : !torch.vtensor<[3,2,4],f32>
}

// -----

// CHECK: func.func @channel_shuffle(
// CHECK: order = array<i64: 0, 1, 2, 4, 3>
// CHECK: kiln.reshape
// CHECK-SAME: -> !torch.vtensor<[1,4,5,6],f32>
// CHECK: return
func.func @channel_shuffle(%x: !torch.vtensor<[1,4,5,2,3],f32>) -> (!torch.vtensor<[1,6,4,5],f32>) {
  %order0 = torch.constant.int 0
  %order1 = torch.constant.int 4
  %order2 = torch.constant.int 3
  %order3 = torch.constant.int 1
  %order4 = torch.constant.int 2
  %order = torch.prim.ListConstruct %order0, %order1, %order2, %order3, %order4 : (!torch.int, !torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %shape0 = torch.constant.int 1
  %shape1 = torch.constant.int 6
  %shape2 = torch.constant.int 4
  %shape3 = torch.constant.int 5
  %shape = torch.prim.ListConstruct %shape0, %shape1, %shape2, %shape3 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %t = "torch.aten.permute"(%x, %order) : (!torch.vtensor<[1,4,5,2,3],f32>, !torch.list<int>) -> !torch.vtensor<[1,3,2,4,5],f32>
  %y = "torch.aten.view"(%t, %shape) : (!torch.vtensor<[1,3,2,4,5],f32>, !torch.list<int>) -> !torch.vtensor<[1,6,4,5],f32>
  return %y : !torch.vtensor<[1,6,4,5],f32>
}
