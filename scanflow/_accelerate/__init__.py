"""`accelerate`, which chooses the coordinates in which NUTS sees a model."""
