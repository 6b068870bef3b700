"""WebShop (Yao et al., 2022), in process: its data files, search, pages and reward."""
