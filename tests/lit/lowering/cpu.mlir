// RUN: kiln opt %s --cpu x86-64-v3 --pass raise,fold,fuse,lower-cpu --remarks | filecheck %s

// CHECK: sym_name = "matmul_0"
// CHECK: vector.fma
// CHECK-SAME: vector<8xf32>
// CHECK-NOT: sym_name = "matmul_1"
// CHECK: func.func @same_kernel_once(
// CHECK: @matmul_0::@matmul_0
// CHECK: @matmul_0::@matmul_0
// CHECK: return
func.func @same_kernel_once(%x: !torch.vtensor<[6,4],f32>) -> (!torch.vtensor<[6,4],f32>) {
  %w = torch.vtensor.literal(dense<2.0> : tensor<4x4xf32>) : !torch.vtensor<[4,4],f32>
  %a = "torch.aten.mm"(%x, %w) : (!torch.vtensor<[6,4],f32>, !torch.vtensor<[4,4],f32>) -> !torch.vtensor<[6,4],f32>
  %y = "torch.aten.mm"(%a, %w) : (!torch.vtensor<[6,4],f32>, !torch.vtensor<[4,4],f32>) -> !torch.vtensor<[6,4],f32>
  return %y : !torch.vtensor<[6,4],f32>
}

// -----

// CHECK: func.func @doubles(
// CHECK-NOT: linalg.generic
// CHECK: @matmul_
// CHECK-NOT: linalg.generic
// CHECK: return
func.func @doubles(%x: !torch.vtensor<[6,4],f64>, %w: !torch.vtensor<[4,4],f64>) -> (!torch.vtensor<[6,4],f64>) {
  %y = "torch.aten.mm"(%x, %w) : (!torch.vtensor<[6,4],f64>, !torch.vtensor<[4,4],f64>) -> !torch.vtensor<[6,4],f64>
  return %y : !torch.vtensor<[6,4],f64>
}

// -----

// CHECK: func.func @pointwise_then_depthwise(
// CHECK-NOT: @matmul_
// CHECK: @pointwise_depthwise_
// CHECK: return
func.func @pointwise_then_depthwise(%x: !torch.vtensor<[1,4,20,20],f32>, %w: !torch.vtensor<[32,4,1,1],f32>, %taps: !torch.vtensor<[32,1,3,3],f32>) -> (!torch.vtensor<[1,32,20,20],f32>) {
  %none = torch.constant.none
  %false = torch.constant.bool false
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %int32 = torch.constant.int 32
  %zeros = torch.prim.ListConstruct %int0, %int0 : (!torch.int, !torch.int) -> !torch.list<int>
  %ones = torch.prim.ListConstruct %int1, %int1 : (!torch.int, !torch.int) -> !torch.list<int>
  %wide = "torch.aten.convolution"(%x, %w, %none, %ones, %zeros, %ones, %false, %zeros, %int1) : (!torch.vtensor<[1,4,20,20],f32>, !torch.vtensor<[32,4,1,1],f32>, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int) -> !torch.vtensor<[1,32,20,20],f32>
  %y = "torch.aten.convolution"(%wide, %taps, %none, %ones, %ones, %ones, %false, %zeros, %int32) : (!torch.vtensor<[1,32,20,20],f32>, !torch.vtensor<[32,1,3,3],f32>, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int) -> !torch.vtensor<[1,32,20,20],f32>
  return %y : !torch.vtensor<[1,32,20,20],f32>
}

// -----

// CHECK: func.func @pointwise_is_returned_too(
// CHECK: @matmul_
// CHECK: @depthwise_
// CHECK: return
func.func @pointwise_is_returned_too(%x: !torch.vtensor<[1,4,20,20],f32>, %w: !torch.vtensor<[32,4,1,1],f32>, %taps: !torch.vtensor<[32,1,3,3],f32>) -> (!torch.vtensor<[1,32,20,20],f32>, !torch.vtensor<[1,32,20,20],f32>) {
  %none = torch.constant.none
  %false = torch.constant.bool false
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %int32 = torch.constant.int 32
  %zeros = torch.prim.ListConstruct %int0, %int0 : (!torch.int, !torch.int) -> !torch.list<int>
  %ones = torch.prim.ListConstruct %int1, %int1 : (!torch.int, !torch.int) -> !torch.list<int>
  %wide = "torch.aten.convolution"(%x, %w, %none, %ones, %zeros, %ones, %false, %zeros, %int1) : (!torch.vtensor<[1,4,20,20],f32>, !torch.vtensor<[32,4,1,1],f32>, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int) -> !torch.vtensor<[1,32,20,20],f32>
  %y = "torch.aten.convolution"(%wide, %taps, %none, %ones, %ones, %ones, %false, %zeros, %int32) : (!torch.vtensor<[1,32,20,20],f32>, !torch.vtensor<[32,1,3,3],f32>, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int) -> !torch.vtensor<[1,32,20,20],f32>
  return %y, %wide : !torch.vtensor<[1,32,20,20],f32>, !torch.vtensor<[1,32,20,20],f32>
}

// -----

// CHECK: func.func @one_query_is_joined_by_the_next_layer(
// CHECK: @attention_for_one_query_
// CHECK-NOT: @join_spans_
// CHECK: @matmul_
// CHECK: return
func.func @one_query_is_joined_by_the_next_layer(%q: !torch.vtensor<[1,4],f32>, %k: !torch.vtensor<[4,6],f32>, %v: !torch.vtensor<[6,4],f32>, %o: !torch.vtensor<[4,6],f32>) -> (!torch.vtensor<[1,6],f32>) {
  %axis = torch.constant.int 1
  %no = torch.constant.bool false
  %s = "torch.aten.mm"(%q, %k) : (!torch.vtensor<[1,4],f32>, !torch.vtensor<[4,6],f32>) -> !torch.vtensor<[1,6],f32>
  %w = "torch.aten._softmax"(%s, %axis, %no) : (!torch.vtensor<[1,6],f32>, !torch.int, !torch.bool) -> !torch.vtensor<[1,6],f32>
  %a = "torch.aten.mm"(%w, %v) : (!torch.vtensor<[1,6],f32>, !torch.vtensor<[6,4],f32>) -> !torch.vtensor<[1,4],f32>
  %y = "torch.aten.mm"(%a, %o) : (!torch.vtensor<[1,4],f32>, !torch.vtensor<[4,6],f32>) -> !torch.vtensor<[1,6],f32>
  return %y : !torch.vtensor<[1,6],f32>
}

// -----

// CHECK: func.func @two_queries(
// CHECK-NOT: @attention_for_one_query_
// CHECK: @attention_
// CHECK: return
func.func @two_queries(%q: !torch.vtensor<[2,4],f32>, %k: !torch.vtensor<[4,6],f32>, %v: !torch.vtensor<[6,4],f32>, %o: !torch.vtensor<[4,6],f32>) -> (!torch.vtensor<[2,6],f32>) {
  %axis = torch.constant.int 1
  %no = torch.constant.bool false
  %s = "torch.aten.mm"(%q, %k) : (!torch.vtensor<[2,4],f32>, !torch.vtensor<[4,6],f32>) -> !torch.vtensor<[2,6],f32>
  %w = "torch.aten._softmax"(%s, %axis, %no) : (!torch.vtensor<[2,6],f32>, !torch.int, !torch.bool) -> !torch.vtensor<[2,6],f32>
  %a = "torch.aten.mm"(%w, %v) : (!torch.vtensor<[2,6],f32>, !torch.vtensor<[6,4],f32>) -> !torch.vtensor<[2,4],f32>
  %y = "torch.aten.mm"(%a, %o) : (!torch.vtensor<[2,4],f32>, !torch.vtensor<[4,6],f32>) -> !torch.vtensor<[2,6],f32>
  return %y : !torch.vtensor<[2,6],f32>
}

// -----

// CHECK: func.func @one_query_reads_a_pool_in_place(
// CHECK-NOT: @embedding_
// CHECK: @attention_for_one_query_
// CHECK: return
func.func @one_query_reads_a_pool_in_place(%q: !torch.vtensor<[1,8],f32>, %keys: !torch.vtensor<[10,8],f32>, %values: !torch.vtensor<[10,8],f32>, %rows: !torch.vtensor<[6],si64>) -> !torch.vtensor<[1,8],f32> {
  %padding = torch.constant.int -1
  %no = torch.constant.bool false
  %first = torch.constant.int 0
  %axis = torch.constant.int 1
  %k = "torch.aten.embedding"(%keys, %rows, %padding, %no, %no) : (!torch.vtensor<[10,8],f32>, !torch.vtensor<[6],si64>, !torch.int, !torch.bool, !torch.bool) -> !torch.vtensor<[6,8],f32>
  %v = "torch.aten.embedding"(%values, %rows, %padding, %no, %no) : (!torch.vtensor<[10,8],f32>, !torch.vtensor<[6],si64>, !torch.int, !torch.bool, !torch.bool) -> !torch.vtensor<[6,8],f32>
  %order = torch.prim.ListConstruct %axis, %first : (!torch.int, !torch.int) -> !torch.list<int>
  %t = "torch.aten.permute"(%k, %order) : (!torch.vtensor<[6,8],f32>, !torch.list<int>) -> !torch.vtensor<[8,6],f32>
  %s = "torch.aten.mm"(%q, %t) : (!torch.vtensor<[1,8],f32>, !torch.vtensor<[8,6],f32>) -> !torch.vtensor<[1,6],f32>
  %w = "torch.aten._softmax"(%s, %axis, %no) : (!torch.vtensor<[1,6],f32>, !torch.int, !torch.bool) -> !torch.vtensor<[1,6],f32>
  %y = "torch.aten.mm"(%w, %v) : (!torch.vtensor<[1,6],f32>, !torch.vtensor<[6,8],f32>) -> !torch.vtensor<[1,8],f32>
  return %y : !torch.vtensor<[1,8],f32>
}

// -----

// CHECK: func.func @two_queries_gather_first(
// CHECK: @embedding_
// CHECK: @attention_
// CHECK: return
func.func @two_queries_gather_first(%q: !torch.vtensor<[2,8],f32>, %keys: !torch.vtensor<[10,8],f32>, %values: !torch.vtensor<[10,8],f32>, %rows: !torch.vtensor<[6],si64>) -> !torch.vtensor<[2,8],f32> {
  %padding = torch.constant.int -1
  %no = torch.constant.bool false
  %first = torch.constant.int 0
  %axis = torch.constant.int 1
  %k = "torch.aten.embedding"(%keys, %rows, %padding, %no, %no) : (!torch.vtensor<[10,8],f32>, !torch.vtensor<[6],si64>, !torch.int, !torch.bool, !torch.bool) -> !torch.vtensor<[6,8],f32>
  %v = "torch.aten.embedding"(%values, %rows, %padding, %no, %no) : (!torch.vtensor<[10,8],f32>, !torch.vtensor<[6],si64>, !torch.int, !torch.bool, !torch.bool) -> !torch.vtensor<[6,8],f32>
  %order = torch.prim.ListConstruct %axis, %first : (!torch.int, !torch.int) -> !torch.list<int>
  %t = "torch.aten.permute"(%k, %order) : (!torch.vtensor<[6,8],f32>, !torch.list<int>) -> !torch.vtensor<[8,6],f32>
  %s = "torch.aten.mm"(%q, %t) : (!torch.vtensor<[2,8],f32>, !torch.vtensor<[8,6],f32>) -> !torch.vtensor<[2,6],f32>
  %w = "torch.aten._softmax"(%s, %axis, %no) : (!torch.vtensor<[2,6],f32>, !torch.int, !torch.bool) -> !torch.vtensor<[2,6],f32>
  %y = "torch.aten.mm"(%w, %v) : (!torch.vtensor<[2,6],f32>, !torch.vtensor<[6,8],f32>) -> !torch.vtensor<[2,8],f32>
  return %y : !torch.vtensor<[2,8],f32>
}
