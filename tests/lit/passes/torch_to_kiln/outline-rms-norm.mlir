// RUN: kiln opt %s --pass outline-rms-norm --remarks | filecheck %s

// CHECK: func.func @built_in(
// CHECK: kiln.map
// CHECK: label = "rms_norm"
// CHECK-NOT: torch.aten
// CHECK: return
func.func @built_in(%x: !torch.vtensor<[2,8],f32>, %w: !torch.vtensor<[8],f32>) -> (!torch.vtensor<[2,8],f32>) {
  %int8 = torch.constant.int 8
  %list_8 = torch.prim.ListConstruct %int8 : (!torch.int) -> !torch.list<int>
  %none = torch.constant.none
  %y = "torch.aten.rms_norm"(%x, %list_8, %w, %none) : (!torch.vtensor<[2,8],f32>, !torch.list<int>, !torch.vtensor<[8],f32>, !torch.none) -> !torch.vtensor<[2,8],f32>
  return %y : !torch.vtensor<[2,8],f32>
}

// -----

// CHECK: func.func @with_inverse(
// CHECK: label = "rms_norm"
// CHECK-SAME: !torch.vtensor<[2,1],f32>
// CHECK: return
func.func @with_inverse(%x: !torch.vtensor<[2,8],f32>) -> (!torch.vtensor<[2,8],f32>, !torch.vtensor<[2,1],f32>) {
  %int8 = torch.constant.int 8
  %list_8 = torch.prim.ListConstruct %int8 : (!torch.int) -> !torch.list<int>
  %none = torch.constant.none
  %y, %r = torch.operator "torch.aten._fused_rms_norm"(%x, %list_8, %none, %none) : (!torch.vtensor<[2,8],f32>, !torch.list<int>, !torch.none, !torch.none) -> (!torch.vtensor<[2,8],f32>, !torch.vtensor<[2,1],f32>)
  return %y, %r : !torch.vtensor<[2,8],f32>, !torch.vtensor<[2,1],f32>
}

// -----

// CHECK: func.func @llama(
// CHECK: kiln.map
// CHECK: label = "rms_norm"
// CHECK-NOT: torch.aten
// CHECK: return
func.func @llama(%x: !torch.vtensor<[2,8],f32>) -> (!torch.vtensor<[2,8],f32>) {
  %int2 = torch.constant.int 2
  %s = "torch.aten.pow.Tensor_Scalar"(%x, %int2) : (!torch.vtensor<[2,8],f32>, !torch.int) -> !torch.vtensor<[2,8],f32>
  %intminus1 = torch.constant.int -1
  %list_minus1 = torch.prim.ListConstruct %intminus1 : (!torch.int) -> !torch.list<int>
  %true = torch.constant.bool true
  %none = torch.constant.none
  %m = "torch.aten.mean.dim"(%s, %list_minus1, %true, %none) : (!torch.vtensor<[2,8],f32>, !torch.list<int>, !torch.bool, !torch.none) -> !torch.vtensor<[2,1],f32>
  %float1eminus06 = torch.constant.float 1.000000e-06
  %int1 = torch.constant.int 1
  %e = "torch.aten.add.Scalar"(%m, %float1eminus06, %int1) : (!torch.vtensor<[2,1],f32>, !torch.float, !torch.int) -> !torch.vtensor<[2,1],f32>
  %r = "torch.aten.rsqrt"(%e) : (!torch.vtensor<[2,1],f32>) -> !torch.vtensor<[2,1],f32>
  %y = "torch.aten.mul.Tensor"(%x, %r) : (!torch.vtensor<[2,8],f32>, !torch.vtensor<[2,1],f32>) -> !torch.vtensor<[2,8],f32>
  return %y : !torch.vtensor<[2,8],f32>
}

// -----

// CHECK: func.func @divided_by_sqrt(
// CHECK: kiln.map
// CHECK: label = "rms_norm"
// CHECK-NOT: torch.aten
// CHECK: return
func.func @divided_by_sqrt(%x: !torch.vtensor<[2,8],f32>) -> (!torch.vtensor<[2,8],f32>) {
  %s = "torch.aten.mul.Tensor"(%x, %x) : (!torch.vtensor<[2,8],f32>, !torch.vtensor<[2,8],f32>) -> !torch.vtensor<[2,8],f32>
  %intminus1 = torch.constant.int -1
  %list_minus1 = torch.prim.ListConstruct %intminus1 : (!torch.int) -> !torch.list<int>
  %true = torch.constant.bool true
  %none = torch.constant.none
  %m = "torch.aten.mean.dim"(%s, %list_minus1, %true, %none) : (!torch.vtensor<[2,8],f32>, !torch.list<int>, !torch.bool, !torch.none) -> !torch.vtensor<[2,1],f32>
  %float1eminus06 = torch.constant.float 1.000000e-06
  %int1 = torch.constant.int 1
  %e = "torch.aten.add.Scalar"(%m, %float1eminus06, %int1) : (!torch.vtensor<[2,1],f32>, !torch.float, !torch.int) -> !torch.vtensor<[2,1],f32>
  %r = "torch.aten.sqrt"(%e) : (!torch.vtensor<[2,1],f32>) -> !torch.vtensor<[2,1],f32>
  %y = "torch.aten.div.Tensor"(%x, %r) : (!torch.vtensor<[2,8],f32>, !torch.vtensor<[2,1],f32>) -> !torch.vtensor<[2,8],f32>
  return %y : !torch.vtensor<[2,8],f32>
}

// -----

// CHECK: func.func @power(
// CHECK: kiln.map
// CHECK: label = "rms_norm"
// CHECK-NOT: torch.aten
// CHECK: return
func.func @power(%x: !torch.vtensor<[2,8],f32>) -> (!torch.vtensor<[2,8],f32>) {
  %int2 = torch.constant.int 2
  %s = "torch.aten.pow.Tensor_Scalar"(%x, %int2) : (!torch.vtensor<[2,8],f32>, !torch.int) -> !torch.vtensor<[2,8],f32>
  %intminus1 = torch.constant.int -1
  %list_minus1 = torch.prim.ListConstruct %intminus1 : (!torch.int) -> !torch.list<int>
  %true = torch.constant.bool true
  %none = torch.constant.none
  %m = "torch.aten.mean.dim"(%s, %list_minus1, %true, %none) : (!torch.vtensor<[2,8],f32>, !torch.list<int>, !torch.bool, !torch.none) -> !torch.vtensor<[2,1],f32>
  %float1eminus06 = torch.constant.float 1.000000e-06
  %int1 = torch.constant.int 1
  %e = "torch.aten.add.Scalar"(%m, %float1eminus06, %int1) : (!torch.vtensor<[2,1],f32>, !torch.float, !torch.int) -> !torch.vtensor<[2,1],f32>
  %floatminus0_5 = torch.constant.float -5.000000e-01
  %r = "torch.aten.pow.Tensor_Scalar"(%e, %floatminus0_5) : (!torch.vtensor<[2,1],f32>, !torch.float) -> !torch.vtensor<[2,1],f32>
  %y = "torch.aten.mul.Tensor"(%r, %x) : (!torch.vtensor<[2,1],f32>, !torch.vtensor<[2,8],f32>) -> !torch.vtensor<[2,8],f32>
  return %y : !torch.vtensor<[2,8],f32>
}

// -----

// CHECK: no epsilon is added inside the root
// CHECK: func.func @epsilon_outside(
// CHECK-NOT: kiln.map
// CHECK: return
func.func @epsilon_outside(%x: !torch.vtensor<[2,8],f32>) -> (!torch.vtensor<[2,8],f32>) {
  %int2 = torch.constant.int 2
  %s = "torch.aten.pow.Tensor_Scalar"(%x, %int2) : (!torch.vtensor<[2,8],f32>, !torch.int) -> !torch.vtensor<[2,8],f32>
  %intminus1 = torch.constant.int -1
  %list_minus1 = torch.prim.ListConstruct %intminus1 : (!torch.int) -> !torch.list<int>
  %true = torch.constant.bool true
  %none = torch.constant.none
  %m = "torch.aten.mean.dim"(%s, %list_minus1, %true, %none) : (!torch.vtensor<[2,8],f32>, !torch.list<int>, !torch.bool, !torch.none) -> !torch.vtensor<[2,1],f32>
  %e = "torch.aten.sqrt"(%m) : (!torch.vtensor<[2,1],f32>) -> !torch.vtensor<[2,1],f32>
  %float1eminus06 = torch.constant.float 1.000000e-06
  %int1 = torch.constant.int 1
  %r = "torch.aten.add.Scalar"(%e, %float1eminus06, %int1) : (!torch.vtensor<[2,1],f32>, !torch.float, !torch.int) -> !torch.vtensor<[2,1],f32>
  %y = "torch.aten.div.Tensor"(%x, %r) : (!torch.vtensor<[2,8],f32>, !torch.vtensor<[2,1],f32>) -> !torch.vtensor<[2,8],f32>
  return %y : !torch.vtensor<[2,8],f32>
}

// -----

// CHECK: the mean is not of a square
// CHECK: func.func @cube(
// CHECK-NOT: kiln.map
// CHECK: return
func.func @cube(%x: !torch.vtensor<[2,8],f32>) -> (!torch.vtensor<[2,8],f32>) {
  %int3 = torch.constant.int 3
  %s = "torch.aten.pow.Tensor_Scalar"(%x, %int3) : (!torch.vtensor<[2,8],f32>, !torch.int) -> !torch.vtensor<[2,8],f32>
  %intminus1 = torch.constant.int -1
  %list_minus1 = torch.prim.ListConstruct %intminus1 : (!torch.int) -> !torch.list<int>
  %true = torch.constant.bool true
  %none = torch.constant.none
  %m = "torch.aten.mean.dim"(%s, %list_minus1, %true, %none) : (!torch.vtensor<[2,8],f32>, !torch.list<int>, !torch.bool, !torch.none) -> !torch.vtensor<[2,1],f32>
  %float1eminus06 = torch.constant.float 1.000000e-06
  %int1 = torch.constant.int 1
  %e = "torch.aten.add.Scalar"(%m, %float1eminus06, %int1) : (!torch.vtensor<[2,1],f32>, !torch.float, !torch.int) -> !torch.vtensor<[2,1],f32>
  %r = "torch.aten.rsqrt"(%e) : (!torch.vtensor<[2,1],f32>) -> !torch.vtensor<[2,1],f32>
  %y = "torch.aten.mul.Tensor"(%x, %r) : (!torch.vtensor<[2,8],f32>, !torch.vtensor<[2,1],f32>) -> !torch.vtensor<[2,8],f32>
  return %y : !torch.vtensor<[2,8],f32>
}

// -----

// CHECK: the mean is not over the last axes
// CHECK: func.func @other_axis(
// CHECK-NOT: kiln.map
// CHECK: return
func.func @other_axis(%x: !torch.vtensor<[2,8],f32>) -> (!torch.vtensor<[2,8],f32>) {
  %int2 = torch.constant.int 2
  %s = "torch.aten.pow.Tensor_Scalar"(%x, %int2) : (!torch.vtensor<[2,8],f32>, !torch.int) -> !torch.vtensor<[2,8],f32>
  %int0 = torch.constant.int 0
  %list_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %true = torch.constant.bool true
  %none = torch.constant.none
  %m = "torch.aten.mean.dim"(%s, %list_0, %true, %none) : (!torch.vtensor<[2,8],f32>, !torch.list<int>, !torch.bool, !torch.none) -> !torch.vtensor<[1,8],f32>
  %float1eminus06 = torch.constant.float 1.000000e-06
  %int1 = torch.constant.int 1
  %e = "torch.aten.add.Scalar"(%m, %float1eminus06, %int1) : (!torch.vtensor<[1,8],f32>, !torch.float, !torch.int) -> !torch.vtensor<[1,8],f32>
  %r = "torch.aten.rsqrt"(%e) : (!torch.vtensor<[1,8],f32>) -> !torch.vtensor<[1,8],f32>
  %y = "torch.aten.mul.Tensor"(%x, %r) : (!torch.vtensor<[2,8],f32>, !torch.vtensor<[1,8],f32>) -> !torch.vtensor<[2,8],f32>
  return %y : !torch.vtensor<[2,8],f32>
}

// -----

// CHECK: it does not scale the tensor that was squared
// CHECK: func.func @other_tensor(
// CHECK-NOT: kiln.map
// CHECK: return
func.func @other_tensor(%x: !torch.vtensor<[2,8],f32>, %z: !torch.vtensor<[2,8],f32>) -> (!torch.vtensor<[2,8],f32>) {
  %int2 = torch.constant.int 2
  %s = "torch.aten.pow.Tensor_Scalar"(%x, %int2) : (!torch.vtensor<[2,8],f32>, !torch.int) -> !torch.vtensor<[2,8],f32>
  %intminus1 = torch.constant.int -1
  %list_minus1 = torch.prim.ListConstruct %intminus1 : (!torch.int) -> !torch.list<int>
  %true = torch.constant.bool true
  %none = torch.constant.none
  %m = "torch.aten.mean.dim"(%s, %list_minus1, %true, %none) : (!torch.vtensor<[2,8],f32>, !torch.list<int>, !torch.bool, !torch.none) -> !torch.vtensor<[2,1],f32>
  %float1eminus06 = torch.constant.float 1.000000e-06
  %int1 = torch.constant.int 1
  %e = "torch.aten.add.Scalar"(%m, %float1eminus06, %int1) : (!torch.vtensor<[2,1],f32>, !torch.float, !torch.int) -> !torch.vtensor<[2,1],f32>
  %r = "torch.aten.rsqrt"(%e) : (!torch.vtensor<[2,1],f32>) -> !torch.vtensor<[2,1],f32>
  %y = "torch.aten.mul.Tensor"(%z, %r) : (!torch.vtensor<[2,8],f32>, !torch.vtensor<[2,1],f32>) -> !torch.vtensor<[2,8],f32>
  return %y : !torch.vtensor<[2,8],f32>
}
