// RUN: not kiln opt %s 2>&1 | filecheck %s

// CHECK: 'kiln.transpose' op needs a permutation
func.func @f(%x: !torch.vtensor<[2,2],f32>) {
  %y = "kiln.transpose"(%x) {order = array<i64: 0, 0>} : (!torch.vtensor<[2,2],f32>) -> !torch.vtensor<[2,2],f32>
  return
}

// -----

// CHECK: 'kiln.reshape' op changes the element count
func.func @f(%x: !torch.vtensor<[2,2],f32>) {
  %y = "kiln.reshape"(%x) : (!torch.vtensor<[2,2],f32>) -> !torch.vtensor<[5],f32>
  return
}

// -----

// CHECK: 'kiln.slice' op runs past its input
func.func @f(%x: !torch.vtensor<[4],f32>) {
  %y = "kiln.slice"(%x) {axis = 0, start = "2", step = 1} : (!torch.vtensor<[4],f32>) -> !torch.vtensor<[3],f32>
  return
}

// -----

// CHECK: 'kiln.matmul' op has unequal inner sizes
func.func @f(%x: !torch.vtensor<[2,3],f32>) {
  %y = "kiln.matmul"(%x, %x) ({
    %total = "kiln.accumulator"() {part = 0} : () -> f32
    "kiln.yield"(%total) : (f32) -> ()
  }) {cancels = false, parts = 1} : (!torch.vtensor<[2,3],f32>, !torch.vtensor<[2,3],f32>) -> !torch.vtensor<[2,3],f32>
  return
}

// -----

// CHECK: 'kiln.conv' op has unequal input channels
func.func @f(%x: !torch.vtensor<[1,8,4],f32>, %w: !torch.vtensor<[1,3,4],f32>) {
  %y = "kiln.conv"(%x, %w) ({
    %total = "kiln.accumulator"() {part = 0} : () -> f32
    "kiln.yield"(%total) : (f32) -> ()
  }) {stride = array<i64: 1>, padding = array<i64: 0>, dilation = array<i64: 1>, groups = 1, transposed = false, fill = 0}
    : (!torch.vtensor<[1,8,4],f32>, !torch.vtensor<[1,3,4],f32>) -> !torch.vtensor<[1,8,4],f32>
  return
}

// -----

// CHECK: 'kiln.map' op reads shape [3], which does not broadcast to [4]
func.func @f(%x: !torch.vtensor<[3],f32>) {
  %y = "kiln.map"() ({
    %value = "kiln.read"(%x) : (!torch.vtensor<[3],f32>) -> f32
    "kiln.yield"(%value) : (f32) -> ()
  }) {axes = array<i64>, label = "copy", resultSegmentSizes = array<i32: 1, 0, 0, 0, 0, 0>, shape = "4", stored = false} : () -> !torch.vtensor<[4],f32>
  return
}

// -----

// CHECK: 'kiln.batch_norm' op needs one statistic for each channel
func.func @f(%x: !torch.vtensor<[2,3],f32>, %v: !torch.vtensor<[2],f32>) {
  %y = "kiln.batch_norm"(%x, %v, %v, %v, %v) {axis = 1, epsilon = 0.1}
    : (!torch.vtensor<[2,3],f32>, !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32>) -> !torch.vtensor<[2,3],f32>
  return
}

// -----

// CHECK: needs a `kiln.shapes` attribute
func.func @f(%x: !torch.vtensor<[?],f32>) {
  %y = "kiln.reshape"(%x) : (!torch.vtensor<[?],f32>) -> !torch.vtensor<[?],f32>
  return
}

// -----

// CHECK: 'kiln.insert' op runs past its destination
func.func @f(%x: !torch.vtensor<[2,4],f32>) {
  %blank = "kiln.blank"() : () -> !torch.vtensor<[2,8],f32>
  %y = "kiln.insert"(%blank, %x) {axis = 1, start = "5"} : (!torch.vtensor<[2,8],f32>, !torch.vtensor<[2,4],f32>) -> !torch.vtensor<[2,8],f32>
  return
}
