data {
  int T, N;
  matrix[T, N] prices;
  array[T, N] int y;
}
parameters {
  real start, slope;
  real<lower=0> start_sd, slope_sd, sd;
  vector[N] x_start, x_slope;
  array[N] vector[T] x;
}
model {
  start ~ normal(2, 2);
  start_sd ~ normal(0, 1);
  slope ~ normal(0, 1);
  slope_sd ~ normal(0, 0.5);
  sd ~ normal(0, 0.2);
  x_start ~ normal(start, start_sd);
  x_slope ~ normal(slope, slope_sd);
  for (n in 1 : N) {
    x[n] ~ std_normal();
    y[ : , n] ~ poisson_log(x_start[n] + sd * cumulative_sum(x[n]) + x_slope[n] * prices[ : , n]);
  }
}
