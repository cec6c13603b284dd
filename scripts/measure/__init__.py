"""The measurements that the GPU check and the benchmarks share."""
