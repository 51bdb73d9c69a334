"""Binary and multinomial logistic regression."""
