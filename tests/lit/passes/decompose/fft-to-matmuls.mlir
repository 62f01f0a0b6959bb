// RUN: kiln opt %s --pass raise,other-ffts-to-matmuls | filecheck %s

// CHECK: func.func @for_the_kernel(
// CHECK-NOT: kiln.matmul
// CHECK: kiln.fft
func.func @for_the_kernel(%x: !torch.vtensor<[16,60,1],f32>) -> !torch.vtensor<[2,16,60,1],f32> {
  %none = torch.constant.none
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %60 = torch.constant.int 60
  %y = torch.operator "torch.kiln.fourier"(%x, %none, %60, %1, %2, %60) : (!torch.vtensor<[16,60,1],f32>, !torch.none, !torch.int, !torch.int, !torch.int, !torch.int) -> !torch.vtensor<[2,16,60,1],f32>
  return %y : !torch.vtensor<[2,16,60,1],f32>
}

// -----

// CHECK: func.func @large_factor(
// CHECK-NOT: kiln.fft
// CHECK: kiln.matmul
// CHECK-NOT: kiln.fft
// CHECK: return
func.func @large_factor(%x: !torch.vtensor<[16,22,1],f32>) -> !torch.vtensor<[2,16,22,1],f32> {
  %none = torch.constant.none
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %22 = torch.constant.int 22
  %y = torch.operator "torch.kiln.fourier"(%x, %none, %22, %1, %2, %22) : (!torch.vtensor<[16,22,1],f32>, !torch.none, !torch.int, !torch.int, !torch.int, !torch.int) -> !torch.vtensor<[2,16,22,1],f32>
  return %y : !torch.vtensor<[2,16,22,1],f32>
}

// -----

// CHECK: func.func @one_row(
// CHECK-NOT: kiln.fft
// CHECK: kiln.matmul
// CHECK-NOT: kiln.fft
// CHECK: return
func.func @one_row(%x: !torch.vtensor<[1,60,1],f32>) -> !torch.vtensor<[2,1,60,1],f32> {
  %none = torch.constant.none
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %60 = torch.constant.int 60
  %y = torch.operator "torch.kiln.fourier"(%x, %none, %60, %1, %2, %60) : (!torch.vtensor<[1,60,1],f32>, !torch.none, !torch.int, !torch.int, !torch.int, !torch.int) -> !torch.vtensor<[2,1,60,1],f32>
  return %y : !torch.vtensor<[2,1,60,1],f32>
}

// -----

// CHECK: func.func @doubles(
// CHECK-NOT: kiln.fft
// CHECK: kiln.matmul
// CHECK-NOT: kiln.fft
// CHECK: return
func.func @doubles(%x: !torch.vtensor<[16,60,1],f64>) -> !torch.vtensor<[2,16,60,1],f64> {
  %none = torch.constant.none
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %60 = torch.constant.int 60
  %y = torch.operator "torch.kiln.fourier"(%x, %none, %60, %1, %2, %60) : (!torch.vtensor<[16,60,1],f64>, !torch.none, !torch.int, !torch.int, !torch.int, !torch.int) -> !torch.vtensor<[2,16,60,1],f64>
  return %y : !torch.vtensor<[2,16,60,1],f64>
}

// -----

// CHECK: func.func @columns(
// CHECK-NOT: kiln.transpose
// CHECK: kiln.fft
// CHECK-NOT: kiln.transpose
// CHECK: return
func.func @columns(%x: !torch.vtensor<[16,60,8],f32>) -> !torch.vtensor<[2,16,60,8],f32> {
  %none = torch.constant.none
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %60 = torch.constant.int 60
  %y = torch.operator "torch.kiln.fourier"(%x, %none, %60, %1, %2, %60) : (!torch.vtensor<[16,60,8],f32>, !torch.none, !torch.int, !torch.int, !torch.int, !torch.int) -> !torch.vtensor<[2,16,60,8],f32>
  return %y : !torch.vtensor<[2,16,60,8],f32>
}

// -----

// CHECK: func.func @few_columns(
// CHECK: kiln.transpose
// CHECK: kiln.fft
// CHECK: kiln.transpose
// CHECK: return
func.func @few_columns(%x: !torch.vtensor<[16,60,3],f32>) -> !torch.vtensor<[2,16,60,3],f32> {
  %none = torch.constant.none
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %60 = torch.constant.int 60
  %y = torch.operator "torch.kiln.fourier"(%x, %none, %60, %1, %2, %60) : (!torch.vtensor<[16,60,3],f32>, !torch.none, !torch.int, !torch.int, !torch.int, !torch.int) -> !torch.vtensor<[2,16,60,3],f32>
  return %y : !torch.vtensor<[2,16,60,3],f32>
}
