"""Worst cases from samples: probability, expectation, quantile and CVaR."""
