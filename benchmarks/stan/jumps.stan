data {
  int T;
  vector[T] y;
}
parameters {
  real<lower=0> sd, noise;
  vector[T] x;
}
model {
  sd ~ normal(0, 1);
  noise ~ normal(0, 1);
  x ~ student_t(3, append_row(0, x[1 : T - 1]), sd);
  y ~ normal(x, noise);
}
