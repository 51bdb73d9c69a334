"""Global inspection of fitted models, on the columns as the user holds them."""
