"""Short tests of the whole product, to repeat on other systems and runtimes. `scripts/test` leaves them out."""
