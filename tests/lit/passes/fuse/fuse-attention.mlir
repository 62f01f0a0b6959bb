// RUN: kiln opt %s --pass raise,fuse,fuse-attention --remarks | filecheck %s

// CHECK: func.func @by_hand(
// CHECK-NOT: kiln.matmul
// CHECK: kiln.attention
// CHECK: nan_if_hidden = true
// CHECK-NOT: kiln.matmul
// CHECK: return
func.func @by_hand(%q: !torch.vtensor<[6,4],f32>, %k: !torch.vtensor<[4,6],f32>, %v: !torch.vtensor<[6,4],f32>, %m: !torch.vtensor<[6,6],f32>) -> (!torch.vtensor<[6,4],f32>) {
  %axis = torch.constant.int 1
  %no = torch.constant.bool false
  %none = torch.constant.none
  %s = "torch.aten.mm"(%q, %k) : (!torch.vtensor<[6,4],f32>, !torch.vtensor<[4,6],f32>) -> !torch.vtensor<[6,6],f32>
  %t = "torch.aten.mul.Tensor"(%s, %m) : (!torch.vtensor<[6,6],f32>, !torch.vtensor<[6,6],f32>) -> !torch.vtensor<[6,6],f32>
  %w = "torch.aten._softmax"(%t, %axis, %no) : (!torch.vtensor<[6,6],f32>, !torch.int, !torch.bool) -> !torch.vtensor<[6,6],f32>
  %y = "torch.aten.mm"(%w, %v) : (!torch.vtensor<[6,6],f32>, !torch.vtensor<[6,4],f32>) -> !torch.vtensor<[6,4],f32>
  return %y : !torch.vtensor<[6,4],f32>
}

// -----

// CHECK: func.func @safe_softmax(
// CHECK: nan_if_hidden = false
// CHECK: return
func.func @safe_softmax(%q: !torch.vtensor<[6,4],f32>, %k: !torch.vtensor<[4,6],f32>, %v: !torch.vtensor<[6,4],f32>, %m: !torch.vtensor<[6,6],f32>) -> (!torch.vtensor<[6,4],f32>) {
  %axis = torch.constant.int 1
  %no = torch.constant.bool false
  %none = torch.constant.none
  %s = "torch.aten.mm"(%q, %k) : (!torch.vtensor<[6,4],f32>, !torch.vtensor<[4,6],f32>) -> !torch.vtensor<[6,6],f32>
  %t = "torch.aten.mul.Tensor"(%s, %m) : (!torch.vtensor<[6,6],f32>, !torch.vtensor<[6,6],f32>) -> !torch.vtensor<[6,6],f32>
  %w = "torch.aten._safe_softmax"(%t, %axis, %none) : (!torch.vtensor<[6,6],f32>, !torch.int, !torch.none) -> !torch.vtensor<[6,6],f32>
  %y = "torch.aten.mm"(%w, %v) : (!torch.vtensor<[6,6],f32>, !torch.vtensor<[6,4],f32>) -> !torch.vtensor<[6,4],f32>
  return %y : !torch.vtensor<[6,4],f32>
}

// -----

// CHECK: func.func @over_the_queries(
// CHECK-NOT: kiln.attention
// CHECK: return
func.func @over_the_queries(%q: !torch.vtensor<[6,4],f32>, %k: !torch.vtensor<[4,6],f32>, %v: !torch.vtensor<[6,4],f32>, %m: !torch.vtensor<[6,6],f32>) -> (!torch.vtensor<[6,4],f32>) {
  %axis = torch.constant.int 0
  %no = torch.constant.bool false
  %none = torch.constant.none
  %s = "torch.aten.mm"(%q, %k) : (!torch.vtensor<[6,4],f32>, !torch.vtensor<[4,6],f32>) -> !torch.vtensor<[6,6],f32>
  %t = "torch.aten.mul.Tensor"(%s, %m) : (!torch.vtensor<[6,6],f32>, !torch.vtensor<[6,6],f32>) -> !torch.vtensor<[6,6],f32>
  %w = "torch.aten._softmax"(%t, %axis, %no) : (!torch.vtensor<[6,6],f32>, !torch.int, !torch.bool) -> !torch.vtensor<[6,6],f32>
  %y = "torch.aten.mm"(%w, %v) : (!torch.vtensor<[6,6],f32>, !torch.vtensor<[6,4],f32>) -> !torch.vtensor<[6,4],f32>
  return %y : !torch.vtensor<[6,4],f32>
}

// -----

// CHECK: func.func @log_softmax(
// CHECK-NOT: kiln.attention
// CHECK: return
func.func @log_softmax(%q: !torch.vtensor<[6,4],f32>, %k: !torch.vtensor<[4,6],f32>, %v: !torch.vtensor<[6,4],f32>, %m: !torch.vtensor<[6,6],f32>) -> (!torch.vtensor<[6,4],f32>) {
  %axis = torch.constant.int 1
  %no = torch.constant.bool false
  %none = torch.constant.none
  %s = "torch.aten.mm"(%q, %k) : (!torch.vtensor<[6,4],f32>, !torch.vtensor<[4,6],f32>) -> !torch.vtensor<[6,6],f32>
  %t = "torch.aten.mul.Tensor"(%s, %m) : (!torch.vtensor<[6,6],f32>, !torch.vtensor<[6,6],f32>) -> !torch.vtensor<[6,6],f32>
  %w = "torch.aten._log_softmax"(%t, %axis, %no) : (!torch.vtensor<[6,6],f32>, !torch.int, !torch.bool) -> !torch.vtensor<[6,6],f32>
  %y = "torch.aten.mm"(%w, %v) : (!torch.vtensor<[6,6],f32>, !torch.vtensor<[6,4],f32>) -> !torch.vtensor<[6,4],f32>
  return %y : !torch.vtensor<[6,4],f32>
}

// -----

// CHECK: its weights have a second reader
// CHECK: func.func @weights_are_returned(
// CHECK-NOT: kiln.attention
// CHECK: return
func.func @weights_are_returned(%q: !torch.vtensor<[6,4],f32>, %k: !torch.vtensor<[4,6],f32>, %v: !torch.vtensor<[6,4],f32>, %m: !torch.vtensor<[6,6],f32>) -> (!torch.vtensor<[6,4],f32>, !torch.vtensor<[6,6],f32>) {
  %axis = torch.constant.int 1
  %no = torch.constant.bool false
  %none = torch.constant.none
  %s = "torch.aten.mm"(%q, %k) : (!torch.vtensor<[6,4],f32>, !torch.vtensor<[4,6],f32>) -> !torch.vtensor<[6,6],f32>
  %t = "torch.aten.mul.Tensor"(%s, %m) : (!torch.vtensor<[6,6],f32>, !torch.vtensor<[6,6],f32>) -> !torch.vtensor<[6,6],f32>
  %w = "torch.aten._softmax"(%t, %axis, %no) : (!torch.vtensor<[6,6],f32>, !torch.int, !torch.bool) -> !torch.vtensor<[6,6],f32>
  %y = "torch.aten.mm"(%w, %v) : (!torch.vtensor<[6,6],f32>, !torch.vtensor<[6,4],f32>) -> !torch.vtensor<[6,4],f32>
  return %y, %w : !torch.vtensor<[6,4],f32>, !torch.vtensor<[6,6],f32>
}

// -----

// CHECK: its scores have a second reader
// CHECK: func.func @scores_are_returned(
// CHECK-NOT: kiln.attention
// CHECK: return
func.func @scores_are_returned(%q: !torch.vtensor<[6,4],f32>, %k: !torch.vtensor<[4,6],f32>, %v: !torch.vtensor<[6,4],f32>, %m: !torch.vtensor<[6,6],f32>) -> (!torch.vtensor<[6,4],f32>, !torch.vtensor<[6,6],f32>) {
  %axis = torch.constant.int 1
  %no = torch.constant.bool false
  %none = torch.constant.none
  %s = "torch.aten.mm"(%q, %k) : (!torch.vtensor<[6,4],f32>, !torch.vtensor<[4,6],f32>) -> !torch.vtensor<[6,6],f32>
  %t = "torch.aten.mul.Tensor"(%s, %m) : (!torch.vtensor<[6,6],f32>, !torch.vtensor<[6,6],f32>) -> !torch.vtensor<[6,6],f32>
  %w = "torch.aten._softmax"(%t, %axis, %no) : (!torch.vtensor<[6,6],f32>, !torch.int, !torch.bool) -> !torch.vtensor<[6,6],f32>
  %y = "torch.aten.mm"(%w, %v) : (!torch.vtensor<[6,6],f32>, !torch.vtensor<[6,4],f32>) -> !torch.vtensor<[6,4],f32>
  return %y, %t : !torch.vtensor<[6,4],f32>, !torch.vtensor<[6,6],f32>
}

// -----

// CHECK: its operands are not all in f32
// CHECK: func.func @in_f64(
// CHECK-NOT: kiln.attention
// CHECK: return
func.func @in_f64(%q: !torch.vtensor<[6,4],f64>, %k: !torch.vtensor<[4,6],f64>, %v: !torch.vtensor<[6,4],f64>, %m: !torch.vtensor<[6,6],f64>) -> (!torch.vtensor<[6,4],f64>) {
  %axis = torch.constant.int 1
  %no = torch.constant.bool false
  %none = torch.constant.none
  %s = "torch.aten.mm"(%q, %k) : (!torch.vtensor<[6,4],f64>, !torch.vtensor<[4,6],f64>) -> !torch.vtensor<[6,6],f64>
  %t = "torch.aten.mul.Tensor"(%s, %m) : (!torch.vtensor<[6,6],f64>, !torch.vtensor<[6,6],f64>) -> !torch.vtensor<[6,6],f64>
  %w = "torch.aten._softmax"(%t, %axis, %no) : (!torch.vtensor<[6,6],f64>, !torch.int, !torch.bool) -> !torch.vtensor<[6,6],f64>
  %y = "torch.aten.mm"(%w, %v) : (!torch.vtensor<[6,6],f64>, !torch.vtensor<[6,4],f64>) -> !torch.vtensor<[6,4],f64>
  return %y : !torch.vtensor<[6,4],f64>
}
