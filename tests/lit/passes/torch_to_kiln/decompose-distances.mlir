// RUN: kiln opt %s --pass decompose-distances | filecheck %s

// CHECK: func.func @manhattan(
// CHECK: kiln.distance
// CHECK: p = 1.0
// CHECK: return
func.func @manhattan(%a: !torch.vtensor<[30,4],f32>, %b: !torch.vtensor<[30,4],f32>) -> (!torch.vtensor<[30,30],f32>) {
  %float1_0 = torch.constant.float 1.000000e+00
  %int0 = torch.constant.int 0
  %y = torch.operator "torch.kiln.cdist"(%a, %b, %float1_0, %int0) : (!torch.vtensor<[30,4],f32>, !torch.vtensor<[30,4],f32>, !torch.float, !torch.int) -> !torch.vtensor<[30,30],f32>
  return %y : !torch.vtensor<[30,30],f32>
}

// -----

// CHECK: func.func @few_rows(
// CHECK-NOT: kiln.matmul
// CHECK: kiln.distance
// CHECK: math.sqrt
// CHECK: return
func.func @few_rows(%a: !torch.vtensor<[25,4],f32>, %b: !torch.vtensor<[25,4],f32>) -> (!torch.vtensor<[25,25],f32>) {
  %float2_0 = torch.constant.float 2.000000e+00
  %int0 = torch.constant.int 0
  %y = torch.operator "torch.kiln.cdist"(%a, %b, %float2_0, %int0) : (!torch.vtensor<[25,4],f32>, !torch.vtensor<[25,4],f32>, !torch.float, !torch.int) -> !torch.vtensor<[25,25],f32>
  return %y : !torch.vtensor<[25,25],f32>
}

// -----

// Clamped before the root.
// CHECK: func.func @many_rows(
// CHECK-NOT: kiln.distance
// CHECK: kiln.matmul
// CHECK: arith.select
// CHECK: math.sqrt
// CHECK: return
func.func @many_rows(%a: !torch.vtensor<[26,4],f32>, %b: !torch.vtensor<[2,4],f32>) -> (!torch.vtensor<[26,2],f32>) {
  %float2_0 = torch.constant.float 2.000000e+00
  %int0 = torch.constant.int 0
  %y = torch.operator "torch.kiln.cdist"(%a, %b, %float2_0, %int0) : (!torch.vtensor<[26,4],f32>, !torch.vtensor<[2,4],f32>, !torch.float, !torch.int) -> !torch.vtensor<[26,2],f32>
  return %y : !torch.vtensor<[26,2],f32>
}

// -----

// CHECK: func.func @matmul_forbidden(
// CHECK-NOT: kiln.matmul
// CHECK: kiln.distance
// CHECK: return
func.func @matmul_forbidden(%a: !torch.vtensor<[26,4],f32>, %b: !torch.vtensor<[2,4],f32>) -> (!torch.vtensor<[26,2],f32>) {
  %float2_0 = torch.constant.float 2.000000e+00
  %int2 = torch.constant.int 2
  %y = torch.operator "torch.kiln.cdist"(%a, %b, %float2_0, %int2) : (!torch.vtensor<[26,4],f32>, !torch.vtensor<[2,4],f32>, !torch.float, !torch.int) -> !torch.vtensor<[26,2],f32>
  return %y : !torch.vtensor<[26,2],f32>
}

// -----

// CHECK: func.func @pdist(
// CHECK: kiln.distance
// CHECK: condensed = true
// CHECK: return
func.func @pdist(%a: !torch.vtensor<[5,4],f32>) -> (!torch.vtensor<[10],f32>) {
  %float2_0 = torch.constant.float 2.000000e+00
  %y = torch.operator "torch.kiln.pdist"(%a, %float2_0) : (!torch.vtensor<[5,4],f32>, !torch.float) -> !torch.vtensor<[10],f32>
  return %y : !torch.vtensor<[10],f32>
}
