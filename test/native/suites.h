// The suites of harness.cpp that have files of their own.
#pragma once

namespace tq::cpu::test {

void run_attention();
void run_kv_rows();
void run_layer();
void run_team();

}  // namespace tq::cpu::test
