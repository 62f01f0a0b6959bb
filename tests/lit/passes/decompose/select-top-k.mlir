// RUN: kiln opt %s --pass raise,select-top-k | filecheck %s

// CHECK: func.func @few(
// CHECK-NOT: kiln.order
// CHECK: label = "top_k"
// CHECK: return
func.func @few(%x: !torch.vtensor<[4,128],f32>) -> !torch.vtensor<[4,2],si64> {
  %k = torch.constant.int 2
  %axis = torch.constant.int 1
  %true = torch.constant.bool true
  %y, %i = "torch.aten.topk"(%x, %k, %axis, %true, %true) : (!torch.vtensor<[4,128],f32>, !torch.int, !torch.int, !torch.bool, !torch.bool) -> (!torch.vtensor<[4,2],f32>, !torch.vtensor<[4,2],si64>)
  return %i : !torch.vtensor<[4,2],si64>
}

// -----

// So many sweeps would take longer than a sort.
// CHECK: func.func @many(
// CHECK: kiln.order
// CHECK: return
func.func @many(%x: !torch.vtensor<[4,128],f32>) -> !torch.vtensor<[4,17],si64> {
  %k = torch.constant.int 17
  %axis = torch.constant.int 1
  %true = torch.constant.bool true
  %y, %i = "torch.aten.topk"(%x, %k, %axis, %true, %true) : (!torch.vtensor<[4,128],f32>, !torch.int, !torch.int, !torch.bool, !torch.bool) -> (!torch.vtensor<[4,17],f32>, !torch.vtensor<[4,17],si64>)
  return %i : !torch.vtensor<[4,17],si64>
}

// -----

// A 64-bit key leaves no room for the position.
// CHECK: func.func @wide(
// CHECK: kiln.order
// CHECK: return
func.func @wide(%x: !torch.vtensor<[4,128],f64>) -> !torch.vtensor<[4,2],si64> {
  %k = torch.constant.int 2
  %axis = torch.constant.int 1
  %true = torch.constant.bool true
  %y, %i = "torch.aten.topk"(%x, %k, %axis, %true, %true) : (!torch.vtensor<[4,128],f64>, !torch.int, !torch.int, !torch.bool, !torch.bool) -> (!torch.vtensor<[4,2],f64>, !torch.vtensor<[4,2],si64>)
  return %i : !torch.vtensor<[4,2],si64>
}
