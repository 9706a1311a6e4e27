from o3d_lepard.cli import main

if __name__ == "__main__":
    main()
