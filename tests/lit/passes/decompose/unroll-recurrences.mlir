// RUN: kiln opt %s --verify-each --pass raise,unroll-recurrences | filecheck %s

// CHECK: func.func @plain(
// CHECK-COUNT-3: kiln.matmul
// CHECK-NOT: kiln.matmul
// CHECK: kiln.concat
// CHECK: return
func.func @plain(%x: !torch.vtensor<[3,1,16],f32>, %h: !torch.vtensor<[1,4],f32>, %c: !torch.vtensor<[1,4],f32>, %w: !torch.vtensor<[16,4],f32>, %b: !torch.vtensor<[16],f32>) -> !torch.vtensor<[3,1,4],f32> {
  %p = torch.constant.none
  %kind = torch.constant.str "lstm"
  %false = torch.constant.bool false
  %y, %cell = torch.operator "torch.kiln.recur"(%x, %h, %c, %w, %b, %p, %kind, %false) : (!torch.vtensor<[3,1,16],f32>, !torch.vtensor<[1,4],f32>, !torch.vtensor<[1,4],f32>, !torch.vtensor<[16,4],f32>, !torch.vtensor<[16],f32>, !torch.none, !torch.str, !torch.bool) -> (!torch.vtensor<[3,1,4],f32>, !torch.vtensor<[1,4],f32>)
  return %y : !torch.vtensor<[3,1,4],f32>
}
