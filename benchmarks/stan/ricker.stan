data {
  int T;
  array[T] int y;
}
parameters {
  real<lower=0> growth, sd, capacity;
  vector<offset=4>[T] x;
}
model {
  vector[T] before = append_row(log(40), x[1 : T - 1]);
  growth ~ lognormal(-0.5, 0.5);
  sd ~ normal(0, 0.5);
  capacity ~ lognormal(4.5, 0.5);
  x ~ normal(before + growth * (1 - exp(before) / capacity), sd);
  y ~ poisson_log(x);
}
