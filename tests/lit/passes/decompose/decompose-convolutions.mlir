// RUN: kiln opt %s --pass raise,decompose-pointwise,decompose-transposed | filecheck %s

// CHECK: func.func @pointwise(
// CHECK-NOT: kiln.conv
// CHECK: kiln.slice
// CHECK-SAME: step = 2
// CHECK: kiln.matmul
// CHECK: return
func.func @pointwise(%x: !torch.vtensor<[1,1,4,4],f32>) -> (!torch.vtensor<[1,2,2,2],f32>) {
  %w = torch.vtensor.literal(dense<[[[[2.0]]], [[[6.0]]]]> : tensor<2x1x1x1xf32>) : !torch.vtensor<[2,1,1,1],f32>
  %none = torch.constant.none
  %int2 = torch.constant.int 2
  %list_2_2 = torch.prim.ListConstruct %int2, %int2 : (!torch.int, !torch.int) -> !torch.list<int>
  %int0 = torch.constant.int 0
  %list_0_0 = torch.prim.ListConstruct %int0, %int0 : (!torch.int, !torch.int) -> !torch.list<int>
  %int1 = torch.constant.int 1
  %list_1_1 = torch.prim.ListConstruct %int1, %int1 : (!torch.int, !torch.int) -> !torch.list<int>
  %false = torch.constant.bool false
  %c = "torch.aten.convolution"(%x, %w, %none, %list_2_2, %list_0_0, %list_1_1, %false, %list_0_0, %int1) : (!torch.vtensor<[1,1,4,4],f32>, !torch.vtensor<[2,1,1,1],f32>, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int) -> !torch.vtensor<[1,2,2,2],f32>
  return %c : !torch.vtensor<[1,2,2,2],f32>
}

// -----

// CHECK: func.func @windows_tile_the_result(
// CHECK-NOT: kiln.conv
// CHECK: kiln.matmul
// CHECK-NOT: kiln.map
// CHECK: return
func.func @windows_tile_the_result(%x: !torch.vtensor<[1,2,4,4],f32>, %w: !torch.vtensor<[2,3,2,2],f32>) -> (!torch.vtensor<[1,3,8,8],f32>) {
  %none = torch.constant.none
  %int2 = torch.constant.int 2
  %list_2_2 = torch.prim.ListConstruct %int2, %int2 : (!torch.int, !torch.int) -> !torch.list<int>
  %int0 = torch.constant.int 0
  %list_0_0 = torch.prim.ListConstruct %int0, %int0 : (!torch.int, !torch.int) -> !torch.list<int>
  %int1 = torch.constant.int 1
  %list_1_1 = torch.prim.ListConstruct %int1, %int1 : (!torch.int, !torch.int) -> !torch.list<int>
  %true = torch.constant.bool true
  %c = "torch.aten.convolution"(%x, %w, %none, %list_2_2, %list_0_0, %list_1_1, %true, %list_0_0, %int1) : (!torch.vtensor<[1,2,4,4],f32>, !torch.vtensor<[2,3,2,2],f32>, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int) -> !torch.vtensor<[1,3,8,8],f32>
  return %c : !torch.vtensor<[1,3,8,8],f32>
}

// -----

// CHECK: func.func @padded_stays(
// CHECK: kiln.conv
// CHECK: return
func.func @padded_stays(%x: !torch.vtensor<[1,1,4,4],f32>) -> (!torch.vtensor<[1,2,6,6],f32>) {
  %w = torch.vtensor.literal(dense<[[[[2.0]]], [[[6.0]]]]> : tensor<2x1x1x1xf32>) : !torch.vtensor<[2,1,1,1],f32>
  %none = torch.constant.none
  %int1 = torch.constant.int 1
  %list_1_1 = torch.prim.ListConstruct %int1, %int1 : (!torch.int, !torch.int) -> !torch.list<int>
  %false = torch.constant.bool false
  %int0 = torch.constant.int 0
  %list_0_0 = torch.prim.ListConstruct %int0, %int0 : (!torch.int, !torch.int) -> !torch.list<int>
  %c = "torch.aten.convolution"(%x, %w, %none, %list_1_1, %list_1_1, %list_1_1, %false, %list_0_0, %int1) : (!torch.vtensor<[1,1,4,4],f32>, !torch.vtensor<[2,1,1,1],f32>, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int) -> !torch.vtensor<[1,2,6,6],f32>
  return %c : !torch.vtensor<[1,2,6,6],f32>
}

// -----

// CHECK: func.func @transposed(
// CHECK-NOT: kiln.conv
// CHECK: kiln.matmul
// CHECK: label = "conv_transpose"
// CHECK: return
func.func @transposed(%x: !torch.vtensor<[1,2,4,4],f32>, %w: !torch.vtensor<[2,3,3,3],f32>) -> (!torch.vtensor<[1,3,9,9],f32>) {
  %none = torch.constant.none
  %true = torch.constant.bool true
  %one = torch.constant.int 1
  %stride0 = torch.constant.int 2
  %stride1 = torch.constant.int 2
  %stride = torch.prim.ListConstruct %stride0, %stride1 : (!torch.int, !torch.int) -> !torch.list<int>
  %zeros0 = torch.constant.int 0
  %zeros1 = torch.constant.int 0
  %zeros = torch.prim.ListConstruct %zeros0, %zeros1 : (!torch.int, !torch.int) -> !torch.list<int>
  %ones0 = torch.constant.int 1
  %ones1 = torch.constant.int 1
  %ones = torch.prim.ListConstruct %ones0, %ones1 : (!torch.int, !torch.int) -> !torch.list<int>
  %c = "torch.aten.convolution"(%x, %w, %none, %stride, %zeros, %ones, %true, %zeros, %one) : (!torch.vtensor<[1,2,4,4],f32>, !torch.vtensor<[2,3,3,3],f32>, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int) -> !torch.vtensor<[1,3,9,9],f32>
  return %c : !torch.vtensor<[1,3,9,9],f32>
}
